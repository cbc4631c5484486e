// What the server is doing, what came of it, and what stands in its way.

import { useEffect, useState } from "preact/hooks";
import { counted, percent, plainEdit, points, spaced } from "report/format.js";
import { Card, html, Note, useAround } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive } from "workbench/live.js";

const SHOWN_FOR = 30_000; // milliseconds, unless an edit was refused

/** @param {string} name @param {(number | null)[]} [shares] Before and after. */
function moved(name, shares = []) {
  const [before, after] = shares.map((share) => percent(share, 0));
  return before !== after && ` ${name} went from ${before} to ${after}.`;
}

/** `figures` says whether to add what the job's refit did. @param {{job: Job, figures?: boolean}} props */
export function Outcome({ job, figures = true }) {
  const [title, { result }] = [plainEdit(job.title), job];
  const measure = spaced(useAround().run.metrics.main_measure);
  if (!result) return title;
  if (result.error) return html`<strong class="problem">Not done: ${title}.</strong> ${result.error}`;
  if (result.unchanged) return html`<strong>Nothing to change: ${title}.</strong>`;
  const { before, after, words, confirmed, located, shortcuts = [], warnings = [] } = figures ? result : {};
  const measured = before != null && after != null;
  return html`
    <strong>Done: ${title}.</strong>
    ${measured && (before === after ? ` Test ${measure} stays at ${percent(after)}.` : ` Test ${measure} went from ${percent(before)} to ${percent(after)} (${points(after - before)}).`)}
    ${moved("The share in words", words)}${moved("The confirmed share", confirmed)}${moved("The located share", located)}
    ${shortcuts.map((shortcut) => ` The effect of ${shortcut.id} went from ${points(shortcut.effect_before, 0)} to ${points(shortcut.effect, 0)}.`)}
    ${warnings.map((text) => html`<br /><small>${text}</small>`)}`;
}

/** Undoes or redoes one edit, and no other. @param {{action: "undo" | "redo", step: Step, children: Content}} props */
export function Reverse({ action, step, children }) {
  const { status, submit } = useLive();
  const busy = status.jobs.some((job) => !job.result);
  return html`<button type="button" title=${step.text} aria-disabled=${busy} onClick=${() => busy || submit({ action, last: step.key })}>${children}</button>`;
}

/** What the jobs that have finished since the last Close came to. */
function News() {
  const { jobs, last, undone } = useLive().status;
  const finished = jobs.filter((job) => job.result);
  const done = finished.at(-1);
  const [dismissed, setDismissed] = useState(done?.id ?? 0);
  const news = finished.filter((job) => job.id > dismissed && (job.refit === done?.refit || job.result?.error));
  const failed = news.some((job) => job.result?.error);
  useEffect(() => {
    const timer = failed ? undefined : setTimeout(() => setDismissed(done?.id ?? 0), SHOWN_FOR);
    return () => clearTimeout(timer);
  }, [done?.id]);
  return news.map((job) => {
    const [action, step, label] = job.order.action === "undo" ? ["redo", undone, "Redo"] : ["undo", last, "Undo"];
    const shared =
      job === done && !job.result?.error && news.some((other) => other !== job && other.refit === job.refit);
    return html`
      <div key=${job.id}>
        <p><${Outcome} job=${job} figures=${job === done} />${shared && " These figures are of all the edits above."}</p>
        ${step && job.step === step.key && html`<${Reverse} action=${action} step=${step}>${label}<//>`}
        ${job === done && html`<button type="button" onClick=${() => setDismissed(job.id)}>Close</button>`}
      </div>`;
  });
}

/** The bar at the foot of the page. */
export function Activity() {
  const { status, offline, refusal, outbox } = useLive();
  const [waiting, { step }] = [status.jobs.filter((job) => !job.result), status];
  const unsent = offline && outbox.waiting.length;
  const lines = [
    offline &&
      html`<p class="problem">${offline} ${unsent ? `This browser keeps your last ${counted(unsent, "answer")} until then.` : ""}</p>`,
    refusal && html`<p class="problem">${refusal}</p>`,
    !offline &&
      (waiting.length > 0 || step) &&
      html`
      <p>${waiting.length > 0 && html`<strong>${waiting[0].title}${waiting.length > 1 && ` and ${waiting.length - 1} more`}…</strong> `}${step?.text}</p>
      <progress aria-label="Progress" key=${Boolean(step?.total)} ...${step?.total ? { max: step.total, value: step.done } : {}} />`,
  ].filter(Boolean);
  return html`<aside class="activity" role="status">${lines.map((line) => html`<div>${line}</div>`)}<${News} /></aside>`;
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
