// What the server is doing, what came of it, and what stands in its way.

import { useEffect, useState } from "preact/hooks";
import { counted, percent, points, spaced } from "report/format.js";
import { Card, html, joined, Note, useAround } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive } from "workbench/live.js";

const SHOWN_FOR = 30_000; // milliseconds, unless an edit was refused

/** @param {{job: Job}} props */
export function Outcome({ job: { title, result } }) {
  const measure = spaced(useAround().run.metrics.main_measure);
  if (!result) return title;
  if (result.error) return html`<strong class="problem">Not done: ${title}.</strong> ${result.error}`;
  const { before, after, shortcuts = [], warnings = [] } = result;
  const measured = before != null && after != null;
  return html`
    <strong>Done: ${title}.</strong>
    ${measured && (before === after ? ` Test ${measure} stays at ${percent(after)}.` : ` Test ${measure} went from ${percent(before)} to ${percent(after)} (${points(after - before)}).`)}
    ${shortcuts.map((own) => ` The effect of ${own.id} went from ${points(own.effect_before, 0)} to ${points(own.effect, 0)}.`)}
    ${warnings.map((text) => html`<br /><small>${text}</small>`)}`;
}

/** @param {{label?: string}} props */
export function Undo({ label = "Undo" }) {
  const { status, submit } = useLive();
  const { last, jobs } = status;
  return (
    last &&
    html`
    <button type="button" title="Take back: ${last.text}" disabled=${jobs.some((job) => !job.result)} onClick=${() => submit({ action: "undo", last: last.key })}>${label}</button>`
  );
}

export function Redo() {
  const { status, submit } = useLive();
  const { undone, jobs } = status;
  return (
    undone &&
    html`
    <div class="actions">
      <button type="button" disabled=${jobs.some((job) => !job.result)} onClick=${() => submit({ action: "redo", last: undone.key })}>Redo</button>
      <span class="note">${undone.text}</span>
    </div>`
  );
}

/** The bar at the foot of the page. */
export function Activity() {
  const { status, offline, refusal, outbox } = useLive();
  const [waiting, finished] = [status.jobs.filter((job) => !job.result), status.jobs.filter((job) => job.result)];
  const done = finished.at(-1);
  const [dismissed, setDismissed] = useState(done?.id ?? 0);
  const news = finished.filter((job) => job.id > dismissed && (job === done || job.result?.error));
  const failed = news.some((job) => job.result?.error);
  useEffect(() => {
    const timer = failed ? undefined : setTimeout(() => setDismissed(done?.id ?? 0), SHOWN_FOR);
    return () => clearTimeout(timer);
  }, [done?.id]);
  const { step } = status;
  const unsent = offline && outbox.waiting.length;
  const undoable = done?.result?.after != null && done.order.action !== "undo" && done.result.edit === status.last?.key;
  const lines = [
    offline &&
      html`<p class="problem">${offline} ${unsent ? `This browser keeps your last ${counted(unsent, "answer")} until then.` : ""}</p>`,
    refusal && !offline && html`<p class="problem">${refusal}</p>`,
    !offline &&
      (waiting.length > 0 || step) &&
      html`
      <p>${waiting.length > 0 && html`<strong>${waiting[0].title}${waiting.length > 1 && ` and ${waiting.length - 1} more`}…</strong> `}${step?.text}</p>
      <progress aria-label="Progress" key=${Boolean(step?.total)} ...${step?.total ? { max: step.total, value: step.done } : {}} />`,
    done &&
      news.length > 0 &&
      html`
      <p>${joined(
        news.map((job) => html`<${Outcome} job=${job} />`),
        html`<br />`,
      )}</p>
      ${undoable && html`<${Undo} />`}
      <button type="button" onClick=${() => setDismissed(done.id)}>Close</button>`,
  ].filter(Boolean);
  return html`<aside class="activity" role="status">${lines.map((line) => html`<div>${line}</div>`)}</aside>`;
}

export function Obstacles() {
  const { status, submit } = useLive();
  const { moved, problem } = status;
  if (!moved && !problem) return null;
  if (!moved)
    return html`<div class="notice"><${Card} title="The photos cannot be loaded" kind="warning"><p>${problem}</p><//></div>`;
  return html`
    <div class="notice">
      <${Card} title=${moved.share === 1 ? "The photos have moved" : `${percent(Math.max(moved.share, 0.01), 0)} of the photos have moved`} kind="warning">
        <p>One of them was at <code>${moved.example}</code>.${problem && " Predictions, teaching and edits need them."}</p>
        <${TextForm} label="The folder that holds them now" action="Find the photos" onSubmit=${(/** @type {string} */ folder) => submit({ action: "locate", folder })} />
        <${Note}>It is on the machine that runs the server. Photos are known by their content, so they may have other names.<//>
      <//>
    </div>`;
}
