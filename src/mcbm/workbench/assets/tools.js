// The controls that go into the slots of the report's views.

import { useRef, useState } from "preact/hooks";
import { link } from "report/address.js";
import { Badge, Chooser, html, Note, useAround } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive, useWaiting } from "workbench/live.js";
import { TargetTools } from "workbench/target.js";

export const NAME_LIMIT = 200;
const RULES = {
  for: "it may only count for it",
  against: "it may only count against it",
  never: "it never counts",
  free: "there is no rule",
};

const Waiting = () => html`<${Badge} kind="changed">under way<//>`;

/** @param {{order: Order, kind?: string, children: Content}} props */
export function OrderButton({ order, kind, children }) {
  const { submit } = useLive();
  const waiting = useWaiting((job) => job.action === order.action && String(job.names) === String(order.names ?? ""));
  return html`<button type="button" class=${kind} aria-disabled=${Boolean(waiting)} onClick=${() => waiting || submit(order)}>${children}</button>`;
}

/** @param {{concept: Concept}} props */
function ConceptTools({ concept: { id, name, unnamed } }) {
  const [{ run }, { carryOut }, [open, setOpen]] = [useAround(), useLive(), useState("")];
  const rule = useRef(/** @type {HTMLSelectElement | null} */ (null));
  /** The form stays until its edit is made, so a refusal loses nothing that was typed. @param {Order} order */
  const act = async (order) => {
    const made = await carryOut({ names: [name], ...order });
    if (made) setOpen((now) => (now === open ? "" : now));
    return made;
  };
  /** @type {Record<string, () => Content>} */
  const forms = {
    Rename: () =>
      html`<${TextForm} label="New name" action="Save the name" value=${name} limit=${NAME_LIMIT} onSubmit=${(/** @type {string} */ text) => act({ action: "rename", new: text })} />`,
    Merge: () => html`
      <${Chooser} label="Merge with" action="Merge the two" names=${run.concepts.map((other) => other.name).filter((other) => other !== name)}
        onChoose=${(/** @type {string} */ other) => act({ action: "merge", names: [name, other] })} />
      <${Note}>Their average takes their place, under this one's name.<//>`,
    "Set a rule": () => html`
      <${Chooser} label="For the class" action="Save the rule" names=${run.classes} onChoose=${(/** @type {string} */ label) => act({ action: "rule", label, rule: rule.current?.value })}>
        <select ref=${rule} aria-label="Rule">${Object.entries(RULES).map(([value, text]) => html`<option value=${value}>${text}</option>`)}</select>
      <//>`,
  };
  /** @param {HTMLElement | null} form */
  const focus = (form) => form?.contains(document.activeElement) || form?.querySelector("input")?.focus();
  const focusOnce = useRef(focus).current;
  return html`
    <div>
      <div class="actions">
        <a class="button primary" href=${link("review", { concept: id })}>${unnamed ? "Name it" : "Review it"}</a>
        ${!unnamed && html`<a class="button" href=${link("teach", { name })}>Correct it by answers</a>`}
        ${Object.keys(forms).map((title) => html`<button type="button" aria-expanded=${open === title} onClick=${() => setOpen(open === title ? "" : title)}>${title}</button>`)}
        <${OrderButton} order=${{ action: "drop", names: [name] }}>Drop<//>
      </div>
      ${open && html`<div key=${open} ref=${focusOnce}>${forms[open]()}</div>`}
    </div>`;
}

/** Enter saves the name, and goes on to the next region. @param {{region: Region}} props */
function RegionTools({ region }) {
  const { submit } = useLive();
  const waiting = useWaiting((order) => order.action === "name_region" && order.region === region.id);
  const current = waiting?.order.new ?? region.name ?? "";
  const skip = () => document.activeElement?.closest("article")?.nextElementSibling?.querySelector("input")?.focus();
  /** @param {string} name */
  const save = (name) => {
    if (name !== current) submit({ action: "name_region", region: region.id, new: name });
    skip();
  };
  return html`
    <${TextForm} optional key=${current} label="Name of region ${region.id}" action="Save" value=${current} limit=${NAME_LIMIT} onSubmit=${save}>
      <button type="button" aria-label="${current ? "Clear the name of" : "Skip"} region ${region.id}" onClick=${() => save("")}>${current ? "Clear" : "Skip"}</button>
    <//>`;
}

/** @param {Photo} photo */
function usePhotoOrders({ id, digest }) {
  const { submit } = useLive();
  return {
    waiting: useWaiting((order) => order.photo === id),
    relabel: (/** @type {string} */ label) => submit({ action: "relabel", photo: id, digest, label }),
    confirm: () => submit({ action: "confirm", photo: id, digest }),
    exclude: () => submit({ action: "exclude", photo: id, digest }),
    include: () => submit({ action: "include", photo: id, digest }),
  };
}

/** @param {{photo: Photo}} props */
function PhotoTools({ photo }) {
  const [{ classes }, { waiting, relabel, exclude, include }] = [useAround().run, usePhotoOrders(photo)];
  return html`
    <details class="card">
      <summary>Is its label wrong? ${waiting && html`<${Waiting} />`}</summary>
      <${Chooser} label="Its true class" action="Relabel" names=${classes} onChoose=${relabel} />
      <p><button type="button" onClick=${photo.excluded ? include : exclude}>${photo.excluded ? "Include" : "Exclude"} this photo</button></p>
      <${Note}>Both can be undone, and neither changes your files.<//>
    </details>`;
}

/** @param {{photo: Photo}} props */
function IncludeButton({ photo }) {
  const { waiting, include } = usePhotoOrders(photo);
  return html`<button type="button" aria-label="Include ${photo.name}" aria-disabled=${Boolean(waiting)} onClick=${include}>Include</button>`;
}

/** @param {{photo: Photo, suggested?: string}} props */
function LabelTools({ photo, suggested }) {
  const { waiting, relabel, confirm, exclude } = usePhotoOrders(photo);
  if (photo.excluded) return html`<${IncludeButton} photo=${photo} />`;
  return html`
    <span class="controls" aria-disabled=${Boolean(waiting)}>
      ${
        suggested &&
        html`<button type="button" aria-label="Relabel ${photo.name} as ${suggested}" onClick=${() => relabel(suggested)}>Relabel</button>
        <button type="button" aria-label="The label of ${photo.name} is right" onClick=${confirm}>It is right</button>`
      }
      <button type="button" aria-label="Exclude ${photo.name}" onClick=${exclude}>Exclude</button>
    </span>`;
}

/** @param {{shortcut: Shortcut}} props */
const ShortcutTools = ({ shortcut: { id, suspect } }) => html`
  <div class="actions">
    <${OrderButton} kind=${suspect ? "primary" : ""} order=${{ action: "remove_shortcuts", names: [id] }}>Remove ${id}<//>
    <span class="note">Teaches the model to ignore the mark. Do it only if that is no part of the class.</span>
  </div>`;

/** @type {Surroundings["tools"]} */
export const tools = {
  concept: ConceptTools,
  region: RegionTools,
  regions: () => null,
  photo: PhotoTools,
  photos: () => html`<a class="button" href="#new">Try a new photo</a>`,
  excluded: IncludeButton,
  label: LabelTools,
  target: TargetTools,
  shortcut: ShortcutTools,
  inspect: () => html`<p><${OrderButton} kind="primary" order=${{ action: "inspect" }}>Inspect it now<//></p>`,
};
