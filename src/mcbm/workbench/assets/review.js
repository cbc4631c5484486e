// The concepts that matter most, one card at a time. A verdict is sent, and the next card comes at once.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { link, param, replace } from "report/address.js";
import { counted, percent, sum } from "report/format.js";
import { ClassLink } from "report/names.js";
import { arrowKeys, Picture } from "report/pictures.js";
import { Badge, Card, Heading, html, joined, Loading, Note, useLoad } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive } from "workbench/live.js";
import { request, withPictures } from "workbench/server.js";
import { NAME_LIMIT, OrderButton } from "workbench/tools.js";

const LISTED = 12;
const HARDLY = 0.1; // of all reasons
const VERDICTS = ["confirm_name", "reject", "skip"];

/** @param {Record<string, (() => void) | false>} actions By key. Typing in a field is left alone. */
function useKeys(actions) {
  useLayoutEffect(() => {
    /** @param {KeyboardEvent} event */
    const onKey = (event) => {
      const target = /** @type {Element} */ (event.target);
      const action = actions[event.key.toLowerCase()];
      const own = target.matches(event.key === "Enter" ? "input, a, button:not(.patch)" : "input:not([type=checkbox])");
      if (!action || own || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (!event.repeat) action();
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  });
}

/** The cards that were asked for, by the concept's id and the model's version. @type {Map<string, Promise<Patch[]>>} */
const cards = new Map();

/** @param {Concept} concept @param {string} [version] Of the model. */
function loadCard({ id }, version) {
  const key = `${id} ${version}`;
  const loading = cards.get(key) ?? request("card", { concept_id: id });
  cards.set(key, loading);
  loading.catch(() => cards.delete(key));
  return loading;
}

/** @param {{patch: Patch, around: boolean}} props */
function PatchPicture({ patch: { photo, box }, around }) {
  const shown = withPictures(photo);
  if (around) return html`<${Picture} photo=${shown} box=${box} />`;
  return html`<img src="${shown.picture}&${box.map((side) => `box=${side}`).join("&")}" alt="" />`;
}

/** @param {{around: boolean, toggle: () => void}} props */
const Around = ({ around, toggle }) =>
  html`<button type="button" aria-pressed=${around} onClick=${toggle}>Whole photos <kbd>P</kbd></button>`;

/** @param {{concept: Concept, decide: (order: Order) => void}} props */
function ConceptCard({ concept, decide }) {
  const { version } = useLive().run;
  const { value: patches, error } = useLoad(() => loadCard(concept, version), concept.id);
  const [[around, setAround], [naming, setNaming]] = [useState(false), useState(false)];
  const check = (/** @type {string} */ name) => location.assign(link("review", { concept: concept.id, name }));
  const focus = useRef((/** @type {HTMLElement | null} */ form) => form?.querySelector("input")?.focus()).current;
  /** @type {[string, string, (() => void) | false][]} */
  const verdicts = [
    ["n", "Name it", () => setNaming(true)],
    ["y", "The name is right", !concept.unnamed && (() => check(concept.name))],
    ["x", "Not a real feature", () => decide({ action: "reject" })],
    ["c", "Cannot tell", () => decide({ action: "skip" })],
  ];
  useKeys({ ...Object.fromEntries(verdicts.map(([key, , action]) => [key, action])), p: () => setAround(!around) });
  const classes = concept.classes.filter(([, weight]) => weight > 0).slice(0, 5);
  return html`
    <${Card} title="What does “${concept.name}” show?" kind="reviewed">
      <p>It gives ${percent(concept.support, 0)} of all reasons${classes.length > 0 && html`, and speaks for ${joined(classes.map(([label]) => html`<${ClassLink} name=${label} />`))}`}.
        ${" "}Its patches run from weak to strong. <a href=${link("concept", { name: concept.name })}>More about it</a></p>
      ${patches ? html`<div class="card-patches">${patches.map((/** @type {Patch} */ patch) => html`<span class="patch"><${PatchPicture} patch=${patch} around=${around} /></span>`)}</div>` : html`<${Loading} error=${error} />`}
      <div class="actions">
        ${verdicts.map(([key, label, action]) => action && html`<button type="button" class=${key === "n" ? "primary" : ""} onClick=${action}>${label} <kbd>${key.toUpperCase()}</kbd></button>`)}
        <${Around} around=${around} toggle=${() => setAround(!around)} />
      </div>
      ${naming && html`<div ref=${focus} onKeyDown=${(/** @type {KeyboardEvent} */ event) => event.key === "Escape" && setNaming(false)}><${TextForm} label="What its patches show" action="Check the name" list="names" limit=${NAME_LIMIT} onSubmit=${check} /></div>`}
    <//>`;
}

/** @param {{concept: Concept, name: string, decide: (order: Order) => void}} props */
function Lineup({ concept: { id, review }, name, decide }) {
  const loaded = useLoad(() => request("lineup", { concept_id: id }), [id, review?.attempts]);
  const /** @type {Patch[] | undefined} */ patches = loaded.value;
  const [[around, setAround], [, redraw], [ticked]] = [useState(false), useState(0), useState(new Set())];
  const grid = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => grid.current?.querySelector("button")?.focus({ preventScroll: true }), [patches]);
  /** @param {Patch} patch */
  const tick = (patch) => {
    if (!ticked.delete(patch.id)) ticked.add(patch.id);
    redraw((count) => count + 1);
  };
  const done = () =>
    patches &&
    decide({ action: "confirm_name", new: name, shown: patches.map((patch) => patch.id), ticked: [...ticked] });
  const back = () => replace(link("review", { concept: id }));
  useKeys({ enter: done, escape: back, p: () => setAround(!around) });
  return html`
    <${Card} title="Tick every patch that shows “${name}”" kind="reviewed">
      <p>In some of them the concept fires, and in others it does not. <span class="keys">Arrows move, and <kbd>Space</kbd> ticks.</span></p>
      ${
        patches
          ? html`<div class="lineup" ref=${grid} onKeyDown=${arrowKeys(".patch")}>${patches.map(
              (patch, i) => html`
              <button type="button" class="patch" aria-label="Patch ${i + 1}" aria-pressed=${ticked.has(patch.id)} data-id=${patch.id} onClick=${() => tick(patch)}><${PatchPicture} patch=${patch} around=${around} /></button>`,
            )}</div>`
          : html`<${Loading} error=${loaded.error} />`
      }
      <div class="actions">
        <button type="button" class="primary" onClick=${done}>Done <kbd>Enter</kbd></button>
        <button type="button" onClick=${back}>Back <kbd>Esc</kbd></button>
        <${Around} around=${around} toggle=${() => setAround(!around)} />
      </div>
    <//>`;
}

/** @param {{concept: Concept, waiting: boolean}} props */
function Standing({ concept: { confirmed, review }, waiting }) {
  if (waiting) return html`<${Badge} kind="changed">under way<//>`;
  if (confirmed) return html`<${Badge} kind="passed">confirmed<//>`;
  if (!review?.attempts) return review && html`<${Badge}>cannot tell<//>`;
  const { name, hits, firing, false_hits: falseHits, others } = review;
  return html`<${Badge} kind="weak">not confirmed<//> <small>You saw “${name}” in ${hits} of its ${firing} patches, and in ${falseHits} of ${others} others.</small>`;
}

export function OnlyChecked() {
  const trial = useLoad(() => request("checked"), null).value;
  if (!trial) return null;
  return html`
    <${Card} title="Keep only what I have checked">
      <p>By your ${counted(trial.names.length, "confirmed or taught concept")} alone, it would get about ${percent(trial.after, 0)} of the validation photos right, against ${percent(trial.now, 0)} now.</p>
      <p><${OrderButton} order=${{ action: "keep", names: trial.names }}>Drop all others<//></p>
    <//>`;
}

export function Review() {
  const { run, status, submit } = useLive();
  const [sent, setSent] = useState(/** @type {string[]} */ ([])); // The status does not show these yet.
  const jobs = status.jobs.filter((job) => !job.result && VERDICTS.includes(job.order.action));
  const waiting = new Set([...sent, ...jobs.map((job) => job.order.ids[0])]);
  const used = run.concepts.filter((c) => c.classes.length).sort((a, b) => (b.support ?? 0) - (a.support ?? 0));
  const open = used.filter((c) => !(c.confirmed || c.review || waiting.has(c.id)));
  const concept = run.concepts.find(({ id }) => id === param("concept") && !waiting.has(id)) ?? open[0];
  const name = concept?.id === param("concept") ? param("name") : "";
  // A refit changes the order, and must not change the card that is being looked at.
  useLayoutEffect(
    () => void (concept && concept.id !== param("concept") && replace(link("review", { concept: concept.id }))),
  );
  const next = open.find((c) => c !== concept);
  useEffect(() => void (next && loadCard(next, run.version)), [next]);
  /** @param {Order} order */
  async function decide(order) {
    const { id } = concept;
    setSent((ids) => [...ids, id]);
    replace("#review");
    await submit({ ...order, names: [concept.name] });
    setSent((ids) => ids.filter((other) => other !== id));
  }
  const [left, share] = [sum(open.map((c) => c.support ?? 0)), run.metrics.confirmed_share ?? 0];
  const listed = used.filter((c, i) => i < LISTED || c === concept);
  return html`
    <${Heading} title="Review">Look at what the model uses most, and say what it is. Each verdict can be undone.<//>
    <div class="teaching">
      <div>${
        concept
          ? html`<${name ? Lineup : ConceptCard} key=${concept.id} concept=${concept} name=${name} decide=${decide} />`
          : html`<${Card} title="Every concept in use has a verdict"><p><a href="#share">Get the report or the model</a>, or <a href="#teach">teach a concept</a> that it lacks.</p><//>`
      }</div>
      <div class="stack">
        <${Card} title="Confirmed by you" kind="answer confirmed">
          <strong>${percent(share, 0)}</strong>
          <p>of all reasons have a name that you have confirmed.</p>
          <progress aria-label="Confirmed share" value=${share} />
          ${open.length > 0 && html`<${Note}>${counted(open.length, "concept")} left, with ${percent(left, 0)} of all reasons.${left < HARDLY && " The rest hardly matter, so you can stop."}<//>`}
          <ol class="queue">${listed.map(
            (c) => html`
            <li key=${c.id} aria-current=${c === concept ? "step" : null}><a href=${link("review", { concept: c.id })}>${c.name}</a> ${percent(c.support, 0)} <${Standing} concept=${c} waiting=${waiting.has(c.id)} /></li>`,
          )}</ol>
          <datalist id="names">${run.concepts.filter((c) => c.confirmed).map((c) => html`<option value=${c.name} />`)}</datalist>
        <//>
        <${OnlyChecked} />
      </div>
    </div>`;
}
