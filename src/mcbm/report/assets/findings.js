// What `mcbm inspect` found.

import { useState } from "preact/hooks";
import { link } from "report/address.js";
import { counted, fixed, percent, points, SPLITS, signed } from "report/format.js";
import { ClassLink, ConceptLink } from "report/names.js";
import { Gallery, Picture, Tile } from "report/pictures.js";
import {
  Badge,
  Card,
  chosen,
  Figure,
  Heading,
  html,
  joined,
  Loading,
  Note,
  Paged,
  Slot,
  useAround,
  useLoad,
  useStill,
} from "report/ui.js";

/** The marks that firmly look foreign, and still sway the model. @param {Findings | null} findings */
export const suspects = (findings) => findings?.shortcuts.filter((shortcut) => shortcut.suspect) ?? [];

/** @param {{example: Experiment, label: string}} props */
function Experiment({ example, label }) {
  const pasted = example.kind === "pasted";
  const sides = [
    { picture: example.before, name: pasted ? "Another class" : "As it is", probability: example.probability_before },
    { picture: example.after, name: pasted ? "Pasted in" : "Covered", probability: example.probability_after },
  ];
  return html`
    <div class="pair">${sides.map(
      (side) => html`
      <figure class="tile">
        <${Picture} photo=${side} box=${example.box} />
        <figcaption><span>${side.name}</span><span><strong>${percent(side.probability, 0)}</strong> ${label}</span></figcaption>
      </figure>`,
    )}
    </div>`;
}

/** @param {{shortcut: Shortcut}} props */
function ShortcutCard({ shortcut }) {
  const verdict = shortcut.removed
    ? ["passed", "removed"]
    : shortcut.suspect
      ? ["weak", "looks foreign"]
      : ["", "may be a true feature"];
  const title = html`${shortcut.id}: a mark that speaks for <${ClassLink} name=${shortcut.label} /> <${Badge} kind=${verdict[0]}>${verdict[1]}<//>`;
  return html`
    <${Card} title=${title} kind="shortcut">
      ${shortcut.foreign.length > 0 && html`<p>What looks foreign: ${shortcut.foreign.join("; ")}.</p>`}
      <div class="figures">
        <${Figure} label=${useAround().run.findings?.outdated && !shortcut.removed ? "Effect on the earlier model" : "Effect on this model"} value=${points(shortcut.effect, 0)}>
          ${shortcut.removed ? `${points(shortcut.effect_before, 0)} before its removal` : `Pasted ${signed(100 * shortcut.pasted, 0)}, covered ${signed(100 * shortcut.covered, 0)}`}
        <//>
        <${Figure} label="On the black box" value=${points(shortcut.black_box_effect, 0)}>In the same experiment<//>
        <${Figure} label="In the class's photos" value=${percent(shortcut.share, 0)}>${percent(shortcut.share_elsewhere, 0)} in the others<//>
      </div>
      <h3>Where it is</h3>
      <${Gallery} strip bare size=${6} query=${{ ids: shortcut.photos.map(({ id }) => id) }} params=${{ shortcut: shortcut.id }} boxes=${new Map(shortcut.photos.map(({ id, box }) => [id, box]))} />
      ${shortcut.examples?.length ? html`<h3>The experiment</h3><div class="pairs">${shortcut.examples.map((example) => html`<${Experiment} example=${example} label=${shortcut.label} />`)}</div>` : null}
      ${shortcut.cost != null && html`<p class="cost">Removing it would change the test accuracy by ${points(-shortcut.cost)}.</p>`}
      ${!shortcut.removed && html`<${Slot} name="shortcut" shortcut=${shortcut}><${Note}>If it is no part of the class: <code>mcbm inspect RUN --remove ${shortcut.id}</code><//><//>`}
    <//>`;
}

/** @param {{slice: Slice}} props */
const SliceCard = ({ slice }) => html`
  <${Card} title=${slice.description} kind="slice">
    <div class="figures">
      <${Figure} label="Accuracy on these" value=${percent(slice.accuracy, 0)}>With 95% confidence, ${slice.interval.map((x) => percent(x, 0)).join(" to ")}<//>
      <${Figure} label="On all others" value=${percent(slice.rest_accuracy, 0)}>Corrected p ${slice.p_value < 0.001 ? "< 0.001" : `= ${fixed(slice.p_value, 3)}`}<//>
      <${Figure} label="Held-out photos" value=${slice.count.toLocaleString("en")}>${joined(slice.concepts.map((name) => html`<${ConceptLink} name=${name} />`))}<//>
    </div>
    <${Gallery} strip size=${6} query=${{ ids: slice.photos }} />
  <//>`;

/** Calls `children` with the photos that have these ids. @param {{ids: number[], children: (photo: (id: number) => Photo) => Content}} props */
function WithPhotos({ ids, children }) {
  const { source } = useAround();
  const { value, error } = useLoad(() => source.photos({ ids, count: ids.length }), ids);
  if (!value) return html`<${Loading} error=${error} />`;
  return children((id) => /** @type {Photo} */ (value.photos.find((photo) => photo.id === id)));
}

/** @typedef {Findings["doubtful_labels"][0] & {settled?: boolean}} Doubt */

/** @param {{doubts: Doubt[]}} props */
function Doubts({ doubts }) {
  const { classes } = useAround().run;
  /** @param {Doubt} doubt @param {Photo} photo */
  const outcome = ({ label }, { label: now, excluded }) =>
    excluded ? "Excluded" : classes[now ?? 0] === label ? "Marked as right" : `Relabelled as ${classes[now ?? 0]}`;
  /** @param {Doubt} doubt @param {Photo} photo */
  const tile = (doubt, photo) => html`
    <${Tile} key=${photo.id} photo=${photo} instead=${doubt.settled && outcome(doubt, photo)}>
      <span>Labelled <${ClassLink} name=${doubt.label} /></span>
      <span class="wrong">Looks like <${ClassLink} name=${doubt.suggested} /> (${percent(doubt.probability, 0)})</span>
      <${Slot} name="label" photo=${photo} suggested=${doubt.suggested} />
    <//>`;
  /** @param {(id: number) => Photo} photo */
  const all = (photo) => html`<div class="card gallery">${doubts.map((doubt) => tile(doubt, photo(doubt.id)))}</div>`;
  return html`<${WithPhotos} ids=${doubts.map(({ id }) => id)}>${all}<//>`;
}

/** @param {{twins: Findings["duplicates"][0] & {settled?: boolean}}} props */
function Twins({ twins }) {
  const { classes } = useAround().run;
  const fault = new Set(twins.labels).size > 1 ? "In different classes" : "In different splits";
  /** @param {(id: number) => Photo} photo */
  const tiles = (photo) =>
    twins.photos.map(photo).map(
      (photo) => html`
    <${Tile} photo=${photo} instead=${twins.settled && (photo.excluded ? "Excluded" : "Kept")}>
      <${ClassLink} name=${classes[photo.label ?? 0]} /><span>${SPLITS[photo.split]} photo</span>
      <${Slot} name="label" photo=${photo} />
    <//>`,
    );
  return html`<${Card} title="${fault}, ${percent(twins.similarity, 0)} alike"><div class="pair"><${WithPhotos} ids=${twins.photos}>${tiles}<//></div><//>`;
}

/** Each kind of finding: its items, what to say of it, and how to draw a page of it. @param {Findings} findings */
const kindsOf = (findings) => ({
  shortcuts: {
    title: "Shortcuts",
    noun: "mark",
    size: 5,
    items: findings.shortcuts.toSorted((a, b) => Number(b.suspect) - Number(a.suspect)),
    pressing: suspects(findings).length,
    about:
      "Local marks that go with one class. Each was pasted into other classes' photos and covered in its own. The effect is the larger of the two changes in the class's probability. A class's true features have an effect too, so those that look foreign come first.",
    draw: (/** @type {Shortcut[]} */ page) =>
      html`<div class="stack">${page.map((shortcut) => html`<${ShortcutCard} key=${shortcut.id} shortcut=${shortcut} />`)}</div>`,
  },
  slices: {
    title: "Failing slices",
    noun: "slice",
    size: 5,
    items: findings.slices,
    pressing: findings.slices.length,
    about:
      "Groups of held-out photos on which accuracy is clearly lower, after a correction for the number of groups tried.",
    draw: (/** @type {Slice[]} */ page) =>
      html`<div class="stack">${page.map((slice) => html`<${SliceCard} slice=${slice} />`)}</div>`,
  },
  labels: {
    title: "Doubtful labels",
    noun: "label",
    size: 24,
    items: findings.doubtful_labels,
    pressing: findings.totals.doubtful_labels,
    about: "Photos that a model trained without them puts in another class, the likeliest first.",
    draw: (/** @type {Findings["doubtful_labels"]} */ page) => html`<${Doubts} doubts=${page} />`,
  },
  duplicates: {
    title: "Near duplicates",
    noun: "group",
    size: 12,
    items: findings.duplicates,
    pressing: findings.totals.duplicates,
    about: "Nearly the same photo in two splits flatters the accuracy. In two classes, one of the labels is wrong.",
    draw: (/** @type {Findings["duplicates"]} */ page) =>
      html`<div class="columns">${page.map((twins) => html`<${Twins} twins=${twins} />`)}</div>`,
  },
});

/** @param {{kind: ReturnType<typeof kindsOf>[keyof ReturnType<typeof kindsOf>]}} props */
function Listed({ kind: { items, size, noun, draw } }) {
  const still = useStill(/** @type {any[]} */ (items), (item) => String(item.id ?? item.p_value ?? item.photos));
  return still.length
    ? html`<${Paged} items=${still} size=${size} noun=${noun}>${draw}<//>`
    : html`<${Card}><p>None was found.</p><//>`;
}

export function FindingsView() {
  const { findings } = useAround().run;
  const [opening] = useState({ kind: "" }); // It stays when what was pressing has been settled.
  const again = html`<${Slot} name="inspect"><p>To inspect it now: <code>mcbm inspect RUN</code></p><//>`;
  if (!findings) {
    return html`
      <${Heading} title="Findings" />
      <${Card} title="This model has not been inspected">
        <p>An inspection looks for shortcuts, groups of photos on which the model fails, wrong labels and duplicates.</p>${again}
      <//>`;
  }
  const kinds = Object.entries(kindsOf(findings));
  opening.kind ||= (kinds.find(([, group]) => group.pressing) ?? kinds[0])[0];
  const open = chosen("kind", { [opening.kind]: true, ...Object.fromEntries(kinds) });
  const [, kind] = kinds.find(([name]) => name === open) ?? kinds[0];
  return html`
    <${Heading} title=${html`Findings ${findings.outdated && html`<${Badge} kind="weak">of an earlier model<//>`}`} />
    ${findings.warnings.length > 0 && html`<${Card} kind="warning"><ul>${findings.warnings.map((text) => html`<li>${text}</li>`)}</ul><//>`}
    <nav class="kinds" aria-label="Kinds of finding">${kinds.map(
      ([name, group]) => html`
      <a class="card figure" href=${link("findings", { kind: name })} aria-current=${name === open}>
        <span>${group.title}</span><strong>${group.pressing}</strong>
        ${name === "shortcuts" && html`<small>suspect, of ${counted(group.items.length, "mark")}</small>`}
      </a>`,
    )}
    </nav>
    <${Note}>${kind.about}<//>
    ${kind.pressing > kind.items.length && html`<${Note}>These are the first ${kind.items.length}. <code>mcbm inspect RUN --json</code> lists all.<//>`}
    <${Listed} key=${open} kind=${kind} />
    ${findings.outdated && html`<${Card} kind="warning split"><p>The model has changed since it was inspected.</p>${again}<//>`}`;
}
