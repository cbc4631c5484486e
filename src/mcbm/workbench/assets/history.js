import { Edits } from "report/edits.js";
import { counted, percent, plainEdit, spaced } from "report/format.js";
import { Card, Heading, html, useAround } from "report/ui.js";
import { Outcome, Reverse } from "workbench/activity.js";
import { useLive } from "workbench/live.js";

export function History() {
  const [{ metrics, accuracies }, { status }] = [useAround().run, useLive()];
  const [measure, { last, undone, jobs, unlearned }] = [metrics.main_measure, status];
  const open = jobs.filter((job) => !job.result).map((job) => job.title);
  const failed = jobs
    .filter((job) => job.result?.error)
    .slice(-5)
    .reverse();
  const waiting = [...open, ...(unlearned ? [`${counted(unlearned, "answer")}, saved but not yet in the model`] : [])];
  return html`
    <${Heading} title="History">
      Test ${spaced(measure)} is ${percent(metrics[measure])}${last && accuracies[0] != null && `, and was ${percent(accuracies[0])} before any edit`}.
      ${" "}Edits from the command line are here too, and every later fit repeats them all.
    <//>
    ${last && html`<div class="actions"><${Reverse} action="undo" step=${last}>Undo the last edit<//><span class="note">${plainEdit(last.text)}</span></div>`}
    ${undone && html`<div class="actions"><${Reverse} action="redo" step=${undone}>Redo this edit<//><span class="note">${plainEdit(undone.text)}</span></div>`}
    ${waiting.length > 0 && html`<${Card} title="Waiting"><ul>${waiting.map((text) => html`<li>${text}</li>`)}</ul><//>`}
    <${Card} title="Edits">${metrics.edits.length ? html`<${Edits} />` : html`<p>The model is as it was fitted.</p>`}<//>
    ${failed.length > 0 && html`<${Card} title="Refused"><ul>${failed.map((job) => html`<li><${Outcome} job=${job} /></li>`)}</ul><//>`}`;
}
