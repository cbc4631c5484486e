// The controls that go into the slots of the report's views.

import { useRef, useState } from "preact/hooks";
import { link } from "report/address.js";
import { counted, percent } from "report/format.js";
import { Badge, Card, Chooser, html, Note, useAround } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive, useWaiting } from "workbench/live.js";

export const NAME_LIMIT = 200;
const USABLE = 0.8; // of the accuracy, for a drop of all patterns to be offered
const RULES = {
  for: "it may only count for it",
  against: "it may only count against it",
  never: "it never counts",
  free: "there is no rule",
};

/** The patterns that are being named. Teaching starts when the new name has landed. @type {Set<string>} */
export const toTeach = new Set();

const Waiting = () => html`<${Badge} kind="changed">under way<//>`;

/** @param {{order: Order, kind?: string, children: Content}} props */
export function OrderButton({ order, kind, children }) {
  const { submit } = useLive();
  const waiting = useWaiting((job) => job.action === order.action && String(job.names) === String(order.names ?? ""));
  return html`<button type="button" class=${kind} aria-disabled=${Boolean(waiting)} onClick=${() => waiting || submit(order)}>${children}</button>`;
}

/** @param {{concept: Concept}} props */
function ConceptTools({ concept: { name, unnamed } }) {
  const [{ run }, { submit }, [open, setOpen]] = [useAround(), useLive(), useState("")];
  const rule = useRef(/** @type {HTMLSelectElement | null} */ (null));
  /** @param {Order} order */
  const act = (order) => {
    setOpen("");
    submit({ names: [name], ...order });
  };
  /** @param {string} text */
  const nameAndTeach = (text) => {
    toTeach.add(name);
    act({ action: "rename", new: text });
  };
  /** @type {Record<string, () => Content>} */
  const forms = {
    ...(unnamed && {
      "Name it": () => html`
        <${TextForm} label="What its pictures show" action="Name and teach" limit=${NAME_LIMIT} onSubmit=${nameAndTeach} />
        <${Note}>You are then asked which photos show it. It counts as named once your answers confirm the name.<//>`,
    }),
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
        ${!unnamed && html`<a class="button primary" href=${link("teach", { name })}>Correct it by answers</a>`}
        ${Object.keys(forms).map((title) => html`<button type="button" class=${title === "Name it" ? "primary" : ""} aria-expanded=${open === title} onClick=${() => setOpen(open === title ? "" : title)}>${title}</button>`)}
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

/** Shown while the vocabulary does not fit. @param {{step: number}} props */
export function Steps({ step }) {
  const { run } = useAround();
  if (!run.noVocabulary) return null;
  const neutral = run.concepts.filter((concept) => concept.unnamed).map(({ name }) => name);
  const trial = run.withoutPatterns;
  const drop =
    trial &&
    (trial.without >= USABLE * trial.now
      ? html`They would get about ${percent(trial.without, 0)} right, against ${percent(trial.now, 0)} now.
          ${" "}<${OrderButton} order=${{ action: "drop", names: neutral }}>Drop ${counted(neutral.length, "pattern")}<//>`
      : `Not yet: they would get only ${percent(trial.without, 0)} right, against ${percent(trial.now, 0)} now.`);
  const steps = [
    run.regions.length > 0 && html`<a href="#regions">Name the regions</a> that you recognise, and skip the others.`,
    html`<a href="#teach">Teach your own concepts</a> by answering yes or no.`,
    neutral.length > 0 && html`Drop the patterns, and decide by named concepts alone. ${drop}`,
  ];
  return html`
    <${Card} title="mcbm has no words for these photos, so it needs yours" kind="steps">
      <ol>${steps.map((text, i) => text && html`<li aria-current=${i === step ? "step" : null}>${text}</li>`)}</ol>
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

/** @param {{photo: Photo, suggested?: string}} props */
function LabelTools({ photo, suggested }) {
  const { waiting, relabel, confirm, exclude } = usePhotoOrders(photo);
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
  regions: () => html`<${Steps} step=${0} />`,
  photo: PhotoTools,
  photos: () => html`<a class="button" href="#new">Try a new photo</a>`,
  label: LabelTools,
  shortcut: ShortcutTools,
  inspect: () => html`<p><${OrderButton} kind="primary" order=${{ action: "inspect" }}>Inspect it now<//></p>`,
};
