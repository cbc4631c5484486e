import { here, param } from "report/address.js";
import { SPLITS } from "report/format.js";
import { Gallery } from "report/pictures.js";
import { Card, chosen, Heading, html, Search, Select, Slot, useAround } from "report/ui.js";

const SHOWN = {
  all: "All, mistakes first",
  mistakes: "Mistakes",
  disputed: "Unlike the black box",
  correct: "Correct",
};

export function Photos() {
  const { run, source } = useAround();
  /** @type {Record<string, string>} */
  const shown = source.complete ? { ...SHOWN, excluded: "Excluded" } : SHOWN;
  const filters = [
    ["label", "True class"],
    ["predicted", "Taken for"],
  ].filter(([name]) => run.classes.includes(param(name)));
  const show = chosen("show", shown);
  const splits = show === "excluded" ? { all: "All", ...SPLITS } : { ...SPLITS, all: "All" }; // The first is the default.
  const split = source.complete ? chosen("split", splits) : "test";
  const query = {
    split: split === "all" ? undefined : split,
    show,
    text: param("q"),
    ...Object.fromEntries(filters.map(([name]) => [name, run.classes.indexOf(param(name))])),
  };
  return html`
    <${Heading} title="Photos">
      ${source.complete ? "" : "The test photos, or as many as this file holds. "}Open one to see why it got its class, and what would change that.
    <//>
    <div class="toolbar">
      <${Search} label="Find a class or file" />
      ${source.complete && html`<${Select} label="Split" name="split" options=${splits} />`}
      <${Select} label="Show" name="show" options=${shown} />
      <${Slot} name="photos" />
    </div>
    ${
      filters.length > 0 &&
      html`<p class="chips">${filters.map(
        ([name, title]) => html`
      <a class="chip" href=${here({ [name]: null, page: null })} aria-label="Remove the filter ${title}: ${param(name)}">${title}: ${param(name)} ×</a>`,
      )}</p>`
    }
    <${Card}><${Gallery} query=${query} /><//>`;
}
