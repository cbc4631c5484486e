// What the model must achieve, what that costs, and the curve on which it lies.

import { useState } from "preact/hooks";
import { Chart, dot, line } from "report/charts.js";
import { counted, percent, withInterval } from "report/format.js";
import { Card, chosen, Heading, html, Note, Select, Slot, Table, useAround } from "report/ui.js";

/** @typedef {import("report/charts.js").Scale} Scale */

function Reached() {
  const { metrics: m } = useAround().run;
  const [target, wanted] = [m.target, new Map(Object.entries(m.target?.recall ?? {}))];
  const recalls = Object.entries(m.per_class_recall).filter(([label], _, all) => wanted.has(label) || all.length <= 20);
  const rows = [
    ...recalls.map(([label, recall]) => [
      `Recall of ${label}`,
      wanted.has(label) && percent(wanted.get(label)),
      withInterval(recall, m.per_class_recall_interval[label]),
    ]),
    ["Accuracy", "", withInterval(m.accuracy, m.accuracy_interval)],
    ["Unsure", "", withInterval(m.unsure, m.unsure_interval)],
    [
      "Accuracy of the others",
      target?.accuracy && percent(target.accuracy),
      withInterval(m.accuracy_when_sure, m.accuracy_when_sure_interval),
    ],
  ];
  return html`
    <${Card} title=${target ? "What the target gives" : "No target is set"}>
      ${target?.problem && html`<p class="problem">It cannot be met, so every photo is unsure. ${target.problem}</p>`}
      <${Table} header=${[counted(m.photos, "test photo"), "Target", "Reached (95% interval)"]} rows=${rows} />
      ${m.without_target && html`<p>Without the target, the accuracy is ${percent(m.without_target.accuracy)}.</p>`}
      ${target && !target.problem && html`<${Note}>The point was chosen on ${counted(target.held_out_photos, "held-out photo")}, none of them a test photo. A recall has a margin for their number.<//>`}
    <//>`;
}

/** @param {{curve: Curve, picked: number | null, onPick?: (recall: number) => void}} props */
function Trade({ curve: { label, now, points }, picked, onPick }) {
  const inPercent = (/** @type {number[]} */ point) => point.map((share) => 100 * share);
  const at = picked == null ? null : points.find(([, caught]) => caught >= picked);
  /** @param {MouseEvent & {currentTarget: SVGElement}} event */
  const pick = ({ currentTarget, clientY }) => {
    const { bottom, height } = currentTarget.getBoundingClientRect();
    onPick?.(Math.min(0.99, Math.max(0.01, Math.round((100 * (bottom - clientY)) / height) / 100)));
  };
  /** @param {Scale} x @param {Scale} y */
  const marks = (x, y) => [
    line(points.map(inPercent), x, y, "for"),
    at && line([[0, at[1]], at, [at[0], 0]].map(inPercent), x, y, "against dashed"),
    dot(inPercent(now), x, y, `Now: ${percent(now[1], 0)} caught, ${percent(now[0], 0)} falsely rejected`),
    onPick &&
      html`<rect class="pick" x=${x(0)} y=${y(100)} width=${x(100) - x(0)} height=${y(0) - y(100)} onClick=${pick} />`,
  ];
  return html`
    <${Chart} xs=${[0, 100]} ys=${[0, 100]} xLabel="Other photos falsely rejected, %" yLabel="Caught, %" legend=${[["for", "Test photos; the dot is the model now"]]}>${marks}<//>
    <${Note}>Now ${percent(now[1], 0)} of the photos of ${label} are caught, and ${percent(now[0], 0)} of the others are taken for it.
      ${at && ` To catch ${percent(picked, 0)} costs about ${percent(at[0], 0)} of the others, and more with the margin.`}<//>`;
}

export function TargetView() {
  const [{ run, tools }, [picked, setPicked]] = [useAround(), useState(/** @type {number | null} */ (null))];
  const aimed = (/** @type {Curve} */ { label }) => Number(Object.hasOwn(run.metrics.target?.recall ?? {}, label));
  const curves = run.curves.toSorted((a, b) => aimed(b) - aimed(a));
  const options = Object.fromEntries(curves.map(({ label }) => [label, label]));
  const curve = curves.find(({ label }) => label === chosen("class", options));
  return html`
    <${Heading} title="Target">A target says how many photos of a class must be caught, or how right the model must be when it is sure. An unsure photo is one that a person should look at.<//>
    <div class="columns">
      <${Reached} />
      <${Card} title="Caught against falsely rejected">
        ${curves.length > 1 && html`<${Select} label="Class to catch" name="class" options=${options} />`}
        ${curve ? html`<${Trade} curve=${curve} picked=${picked} onPick=${tools.target && setPicked} />` : html`<p>With this many classes, only those that have a target get a curve.</p>`}
        <${Slot} name="target" label=${curve?.label} picked=${picked} onPick=${setPicked}><${Note}>Set one in the workbench, or with <code>mcbm target</code>.<//><//>
      <//>
    </div>`;
}
