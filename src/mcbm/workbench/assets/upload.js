// A photo that the run has never seen, dropped anywhere on the page or chosen as a file.

import { link, param } from "report/address.js";
import { Explanation } from "report/explanation.js";
import { Heading, html, Loading, useLoad } from "report/ui.js";
import { request } from "workbench/server.js";

const MOST_BYTES = 32 * 2 ** 20; // as in guard.py
/** Each file with the ids of all that came with it, by an id that no earlier visit can have left in the address. @type {Map<string, {file: File, together: string[]}>} */
const files = new Map();

/** @param {FileList | null | undefined} chosen */
function open(chosen) {
  if (!chosen?.length) return;
  const together = [...chosen].map(() => crypto.randomUUID().slice(0, 8));
  for (const [i, id] of together.entries()) files.set(id, { file: chosen[i], together });
  location.assign(link("new", { id: together[0] }));
}

export function acceptDrops() {
  addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (event.dataTransfer?.files.length) event.preventDefault();
    open(event.dataTransfer?.files);
  });
}

/** @param {File} file @returns {Promise<Upload>} */
async function explain(file) {
  if (file.size > MOST_BYTES) throw new Error(`That is over the limit of ${MOST_BYTES / 2 ** 20} MB.`);
  return request("explain", file);
}

/** @param {{file: File}} props */
function Result({ file }) {
  const { value, error } = useLoad(() => explain(file), null);
  if (!value) return html`<${Loading} error=${error} />`;
  const [photo, maps] = [{ ...value, id: -1, name: file.name, label: null }, new Map(value.maps)];
  return html`<${Explanation} key=${value} photo=${photo} loadMaps=${async (/** @type {string[]} */ names) => names.map((name) => maps.get(name))} />`;
}

export function NewPhoto() {
  const { file, together = [] } = files.get(param("id")) ?? {};
  return html`
    <${Heading} title=${file?.name ?? "A new photo"}>It is explained by the model as it is now, and is not kept.<//>
    <label class="drop ${file ? "" : "empty"}">
      <span>Drop photos anywhere on the page, or choose some.</span>
      <input type="file" multiple accept="image/*,.heic,.heif,.tif,.tiff,.dcm" onChange=${(/** @type {{currentTarget: HTMLInputElement}} */ event) => open(event.currentTarget.files)} />
    </label>
    ${
      together.length > 1 &&
      html`<nav class="chips" aria-label="The dropped photos"><span class="note">${together.length} photos:</span>${together.map(
        (id) =>
          html`<a class="chip ${id === param("id") ? "for" : ""}" aria-current=${id === param("id")} href=${link("new", { id })}>${files.get(id)?.file.name}</a>`,
      )}</nav>`
    }
    ${file && html`<${Result} file=${file} />`}`;
}
