// One photo: why it got its class, and what would change that.

import { useMemo, useState } from "preact/hooks";
import { address, here, param, replace } from "report/address.js";
import { Bar } from "report/charts.js";
import { changed, decide, doubt, largest, shareOf, stateOf } from "report/decision.js";
import { holdStill } from "report/focus.js";
import { fixed, percent, SPLITS, signed, sum } from "report/format.js";
import { breakable, ClassLink, ConceptLink, RegionLink } from "report/names.js";
import { Patches } from "report/patches.js";
import { changesByPhoto, lastGallery, Picture, photoLink } from "report/pictures.js";
import {
  Badge,
  Card,
  Chooser,
  Heading,
  html,
  Loading,
  Missing,
  Note,
  Slot,
  Table,
  useAround,
  useLoad,
} from "report/ui.js";

const [REASONS, CONTRASTS, MISSED] = [5, 6, 3];
/** @typedef {ReturnType<typeof decide>} Decision */

/** The changes in the address, by concept name. They have the form of `mcbm explain --set`. */
function readChanges() {
  const texts = address().params.getAll("set");
  return new Map(texts.map((text) => [text.slice(0, text.lastIndexOf("=")), text.slice(text.lastIndexOf("=") + 1)]));
}

/** @param {string} name @param {string | null} change */
function setChange(name, change) {
  const changes = readChanges();
  if (change == null) changes.delete(name);
  else changes.set(name, change);
  replace(here({ set: [...changes].map((pair) => pair.join("=")) }));
}

/** A button that makes a change, or takes it back. @param {{name: string, setting: string, label: string, children: Content}} props */
function Preset({ name, setting, label, children }) {
  const pressed = readChanges().get(name) === setting;
  /** @param {{currentTarget: Element}} event */
  const toggle = (event) => {
    holdStill(event.currentTarget);
    setChange(name, pressed ? null : setting);
  };
  return html`<button type="button" aria-label="${label}: ${name}" aria-pressed=${pressed} onClick=${toggle}>${children}</button>`;
}

/** Outline a concept on the large photo, and bring that into sight. @param {string | null} name */
function showWhere(name) {
  replace(here({ concept: name, region: null }));
  document.querySelector(".stage .picture")?.scrollIntoView({ block: "nearest" });
}

/** @param {{name: string, value: number}} props */
function ValueInput({ name, value }) {
  const [typed, setTyped] = useState(/** @type {string | null} */ (null));
  /** @param {{currentTarget: HTMLInputElement}} event */
  const type = ({ currentTarget: input }) => {
    setTyped(input.value);
    const text = input.value.trim().replace(",", ".").replace("−", "-");
    if (text && Number.isFinite(Number(text))) setChange(name, String(Number(text)));
  };
  // A field of the type "number" would drop a decimal comma.
  return html`<input role="spinbutton" aria-valuenow=${value} autocomplete="off" aria-label="Value of ${name}" value=${typed ?? fixed(value)} onInput=${type} onBlur=${() => setTyped(null)} />`;
}

/** @param {{photo: Photo, concept: Concept, map?: Light | null, value: number, original: number, share: number, scale: number, normal: boolean}} props */
function Reason({ photo, concept, map, value, original, share, scale, normal }) {
  const notFound = normal && share > 0 && value < Math.min(0, concept.border);
  const [{ name }, { complete }] = [concept, useAround().source];
  const lit = param("concept") === name;
  const elsewhere = complete || photo.id < 0 ? "No map" : "Map in the workbench";
  const unplaced = concept.mapped ? elsewhere : "Whole photo";
  const whyNoMap = Math.min(value, original) > concept.border ? unplaced : "Not found";
  const presets = [
    ["present", "Present"],
    ["absent", "Absent"],
    ["0", "Ignore"],
  ].map(([setting, label]) => html`<${Preset} name=${name} setting=${setting} label=${label}>${label}<//>`);
  return html`
    <div class="reason ${value === original ? "" : "changed"}" data-concept=${name}>
      <button type="button" class="thumb" disabled=${!map} aria-pressed=${lit} aria-label="Show where: ${name}" onClick=${() => showWhere(lit ? null : name)}>
        ${map ? html`<${Picture} photo=${photo} map=${map} />` : html`<span class="picture gone">${map === null && whyNoMap}</span>`}
      </button>
      <div class="what">
        <span>${notFound && "no "}<${ConceptLink} name=${name} /> ${value !== original && html`<${Badge} kind="changed">changed from ${fixed(original)}<//>`}</span>
        <small>${stateOf(concept, value)}</small>
      </div>
      <${Patches} concept=${concept} />
      <${Bar} share=${share} largest=${scale} />
      <div class="controls"><${ValueInput} name=${name} value=${value} />${presets}</div>
    </div>`;
}

/** What each concept adds to the gap between two classes. @param {Decision} decision @param {number} rival */
function gaps(decision, rival) {
  const [winner, other] = [decision.shares(decision.label), decision.shares(rival)];
  return new Map([...winner.keys(), ...other.keys()].map((k) => [k, (winner.get(k) ?? 0) - (other.get(k) ?? 0)]));
}

/** The concepts that speak for a class but are not found, by what finding each would gain. @param {Run} run @param {number[]} values @param {number} label @param {number} rival */
function missed({ concepts, head }, values, label, rival) {
  const against = new Map(head.weights[label]);
  const gains = head.weights[rival]
    .filter(([k, weight]) => weight > 0 && values[k] < concepts[k].present)
    .map(
      ([k, weight]) =>
        /** @type {[number, number]} */ ([k, (weight - (against.get(k) ?? 0)) * (concepts[k].present - values[k])]),
    );
  return largest(new Map(gains.filter(([, gain]) => gain > 0)), MISSED);
}

/** @param {Run} run @param {number[]} values @param {Decision} decision @param {number} rival */
const contrasted = (run, values, decision, rival) => [
  ...new Set([...largest(gaps(decision, rival), CONTRASTS), ...missed(run, values, decision.label, rival)]),
];

/** @param {{photo: Photo, decision: Decision, rival: number, values: number[], shown: number[], maps: Map<string, Light | null | undefined>}} props */
function Contrast({ photo, decision, rival, values, shown, maps }) {
  const { run } = useAround();
  const { classes, concepts, head } = run;
  const lacking = missed(run, values, decision.label, rival);
  const sides = [decision.label, rival];
  const shares = sides.map(decision.shares);
  const rows = shown.map((k) => {
    const { name } = concepts[k];
    const where =
      maps.get(name) &&
      html`<button type="button" class="link" aria-label="Light up ${name}" onClick=${() => showWhere(name)}>Show where</button>`;
    const cures = decide(head, values.with(k, concepts[k].present)).label === rival;
    const effect = `speak for ${classes[rival]}${cures ? ", and decide for it" : ""}`;
    const remark = rival === photo.label ? `Missed? It would ${effect}.` : `If it were present, it would ${effect}.`;
    const offer =
      (lacking.includes(k) || readChanges().get(name) === "present") &&
      html`<br /><small class="missed"><${Preset} name=${name} setting="present" label="Set to present">Set it to present<//> ${lacking.includes(k) && remark}</small>`;
    return [
      html`<${ConceptLink} name=${name} /><br /><small>${stateOf(concepts[k], values[k])} ${where}</small>${offer}`,
      ...shares.map((ofClass) => signed(ofClass.get(k) ?? 0)),
    ];
  });
  const rest = shares.map((ofClass) => sum([...ofClass].filter(([k]) => !shown.includes(k)).map(([, share]) => share)));
  return html`
    <${Card} kind="contrast" title="Why ${classes[decision.label]} and not ${classes[rival]}${rival === photo.label ? ", its true class" : ""}">
      <${Table} header=${["What each concept adds to", ...sides.map((c) => html`<${ClassLink} name=${classes[c]} />`)]} rows=${[
        ...rows,
        ["All other concepts", ...rest.map((x) => signed(x))],
        ["Bias", ...sides.map((c) => signed(head.bias[c]))],
        ["Score", ...sides.map((c) => signed(decision.logits[c]))],
        ["Probability", ...sides.map((c) => percent(decision.probabilities[c]))],
      ]} />
      <${Chooser} label="Why not another class?" action="Compare" names=${classes} onChoose=${(/** @type {string} */ name) => replace(here({ rival: name }))} />
    <//>`;
}

/** The large photo, with what the address asks to see on it. @param {{photo: Photo, map?: Light | null, children: Content}} props */
function Stage({ photo, map, children }) {
  const { run, source } = useAround();
  const region = run.regions.find(({ id }) => String(id) === param("region"))?.id;
  const mask = useLoad(
    async () => (region ? (await source.maps([photo.id], { region }))[photo.id]?.[0] : null),
    [photo.id, region],
  ).value;
  const shortcut = run.findings?.shortcuts.find(({ id }) => id === param("shortcut"));
  const subject = map
    ? html`<${ConceptLink} name=${param("concept")} marked=${false} />`
    : mask && html`<${RegionLink} id=${region} />`;
  return html`
    <div class="stage">
      ${children}
      <${Picture} large photo=${photo} map=${map ?? mask} box=${shortcut?.photos.find(({ id }) => id === photo.id)?.box} />
      <${Note}>
        ${subject ? html`Outlined: ${subject}. ${map && run.estimated} <a href=${here({ concept: null, region: null })}>Show the plain photo</a>` : "The model sees what is inside the thin frame."}
        ${photo.large && html` · <a href=${photo.large} target="_blank">Full size</a>`}
      <//>
    </div>`;
}

/** @param {{photo: Photo, decision: Decision, before: Decision, values: number[]}} props */
function Verdict({ photo, decision: { label, probabilities, logits }, before, values }) {
  const { run } = useAround();
  const [{ classes }, unsure] = [run, doubt(run, values, photo.unfamiliar)];
  const [inWords, confirmed] = [shareOf(run, values, label, "named"), shareOf(run, values, label, "confirmed")];
  const undo = html`
    <span>Without your changes: ${classes[before.label]} (${percent(before.probabilities[before.label])})</span>
    <button type="button" onClick=${() => replace(here({ set: null }))}>Reset</button>`;
  const unaimed = decide(
    { ...run.head, bias: run.head.bias.map((bias, c) => bias - (run.head.shift[c] ?? 0)) },
    values,
  );
  const hint =
    unaimed.label === label
      ? html`<span class="note">Change a concept, and the decision follows.</span>`
      : html`<b>Without the target: ${classes[unaimed.label]}</b>`;
  const mark = label === photo.label ? ["passed", "✓ correct"] : ["weak", "✗ wrong"];
  return html`
    <div class="verdict" aria-live="polite" data-label=${classes[label]} data-logit=${logits[label]} data-probability=${probabilities[label]}>
      <h2><${ClassLink} name=${classes[label]} /> (${percent(probabilities[label])}) ${unsure && html`<${Badge} kind="weak unsure">unsure: ${unsure}<//> `}${photo.label != null && html`<${Badge} kind=${mark[0]}>${mark[1]}<//>`}</h2>
      <p class="in-words note">${percent(inWords, 0)} of what speaks for this class is in words, and ${percent(confirmed, 0)} in checked words.</p>
      <p class="tried">${readChanges().size ? undo : hint}</p>
    </div>`;
}

/** @param {{photo: Explained, loadMaps: (concepts: string[]) => Promise<(Light | null)[] | undefined>}} props */
export function Explanation({ photo, loadMaps }) {
  const { run } = useAround();
  const { concepts, classes, head } = run;
  const [known, changes] = [new Map(photo.values), readChanges()];
  const original = concepts.map(({ name }) => known.get(name) ?? 0);
  const values = concepts.map((concept, k) => changed(concept, original[k], changes.get(concept.name)));
  const [before, decision] = [decide(head, original), decide(head, values)];
  const shares = decision.shares(decision.label);
  const rivals = [classes.indexOf(param("rival")), photo.label ?? -1, before.label, decision.runnerUp];
  const rival = rivals.find((c) => c >= 0 && c !== decision.label) ?? 0;
  // A row stays once shown, so that nothing moves under the reader's hands.
  const [rows] = useState(() => new Set(largest(before.shares(before.label), REASONS).map((k) => concepts[k].name)));
  for (const name of [...largest(shares, REASONS).map((k) => concepts[k].name), ...changes.keys(), param("concept")])
    rows.add(name);
  const shown = [...rows].map((name) => concepts.findIndex((concept) => concept.name === name)).filter((k) => k >= 0);
  const pair = useMemo(() => new Set(), [String([decision.label, rival].sort()), run]);
  for (const k of contrasted(run, values, decision, rival)) pair.add(k);
  const mapped = [...new Set([...shown, ...pair].map((k) => concepts[k].name))].sort();
  const [found] = useState(() => /** @type {Map<string, Light | null | undefined>} */ (new Map()));
  useLoad(
    () => loadMaps(mapped).then((loaded) => mapped.map((name, i) => found.set(name, loaded?.[i] ?? null))),
    mapped,
  );
  const maps = new Map(found); // What the reader sets to absent loses its outline too.
  for (const [k, { name, border }] of concepts.entries()) if (values[k] <= border) maps.set(name, null);
  const rest = sum([...shares].filter(([k]) => !shown.includes(k)).map(([, share]) => share));
  const scale = Math.max(Math.abs(rest), ...[...shares.values()].map(Math.abs));
  const verdict = html`<${Verdict} photo=${photo} decision=${decision} before=${before} values=${values} />`;
  const stage = html`<${Stage} photo=${photo} map=${maps.get(param("concept"))}>${photo.values && verdict}<//>`;
  const tools = photo.id >= 0 && html`<${Slot} name="photo" photo=${photo} />`;
  if (!photo.values)
    return html`<div class="explanation">${stage}<div class="stack"><${Note}>The concept values of this photo are not available here.<//>${tools}</div></div>`;
  return html`
    <div class="explanation">
      ${stage}
      <div class="stack">
        <${Card} title="Its reasons">
          ${shown.map(
            (k) => html`
            <${Reason} key=${concepts[k].name} photo=${photo} concept=${concepts[k]} map=${maps.get(concepts[k].name)} value=${values[k]} original=${original[k]} share=${shares.get(k) ?? 0} scale=${scale} normal=${decision.label === head.normal} />`,
          )}
          <div class="reason rest"><span class="note">All other concepts</span><${Bar} share=${rest} largest=${scale} /></div>
          <${Note}>A bar is what the concept adds to this class's score. Values are in standard deviations from the average photo. A change here does not alter the model.<//>
          <${Chooser} label="Another concept" action="Show" names=${concepts.map(({ name }) => name)} onChoose=${(/** @type {string} */ name) => replace(here({ concept: name }))} />
        <//>
        <${Contrast} photo=${photo} decision=${decision} rival=${rival} values=${values} shown=${[...pair]} maps=${maps} />
        ${tools}
      </div>
    </div>`;
}

/** The next photo's page gives the focus to the button that led there. @param {HTMLElement | null} button */
function refocus(button) {
  if (button?.textContent !== lastGallery.step) return;
  lastGallery.step = "";
  queueMicrotask(() => button.focus({ preventScroll: true }));
}

/** @param {{id: number}} props */
function Neighbours({ id }) {
  const [{ source }, { query, places }] = [useAround(), lastGallery];
  const at = places.get(id);
  const start = Math.max(0, (at ?? 0) - 1);
  const { value } = useLoad(
    async () => (at == null ? [] : (await source.photos({ ...query, start, count: 3 })).photos),
    id,
  );
  for (const [i, photo] of value?.entries() ?? []) if (photo.id !== id) places.set(photo.id, start + i);
  const steps = [
    { label: "Previous photo", to: value?.[(at ?? 0) - 1 - start]?.id },
    { label: "Next photo", to: value?.[(at ?? 0) + 1 - start]?.id },
  ];
  const place = { concept: param("concept"), region: param("region"), shortcut: param("shortcut") };
  return html`<nav class="pager" aria-label="Photos">${steps.map(({ label, to }) => to != null && html`<a class="button" href=${photoLink(to, place)} ref=${refocus} onClick=${() => Object.assign(lastGallery, { step: label })}>${label}</a>`)}</nav>`;
}

export function PhotoView() {
  const [{ run, source }, id] = [useAround(), Number.parseInt(param("id"), 10)];
  const { value: photo, error } = useLoad(async () => (id >= 0 ? source.photo(id) : null), id);
  changesByPhoto.set(id, address().params.getAll("set"));
  if (photo === null) return html`<${Missing} what="photo ${param("id")} to show here" />`;
  if (!photo) return html`<${Loading} error=${error} />`;
  return html`
    <div class="split">
      <${Heading} title=${breakable(photo.name)}>
        ${SPLITS[photo.split]} photo of <${ClassLink} name=${run.classes[photo.label ?? 0]} />.
        ${photo.blackBox != null && html` The black box says <${ClassLink} name=${run.classes[photo.blackBox]} />.`}
        ${photo.excluded && html` <${Badge}>excluded<//> <${Slot} name="excluded" photo=${photo} />`}
      <//>
      <${Neighbours} id=${id} />
    </div>
    <${Explanation} key=${id} photo=${photo} loadMaps=${async (/** @type {string[]} */ concepts) => (await source.maps([id], { concepts }))[id]} />`;
}
