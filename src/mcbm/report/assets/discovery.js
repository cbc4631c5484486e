import { Chart, dot, line } from "report/charts.js";
import { fixed, percent } from "report/format.js";
import { Card, Figure, Heading, html, Note, Table, useAround } from "report/ui.js";

/** @typedef {import("report/charts.js").Scale} Scale */

/** @param {{discovery: Discovery}} props */
function Density({ discovery: { edges, kept, pruned } }) {
  /** @param {Scale} x @param {Scale} y */
  const blocks = (x, y) =>
    kept.flatMap((count, i) =>
      [
        [0, pruned[i]],
        [pruned[i], count],
      ].map(
        ([from, size], upper) =>
          size > 0 &&
          html`
        <rect x=${x(edges[i])} width=${Math.max(1, x(edges[i + 1]) - x(edges[i]) - 1)} y=${y(from + size)} height=${y(from) - y(from + size)} class=${upper ? "for" : "against"}>
          <title>${size} latents</title>
        </rect>`,
      ),
    );
  return html`
    <${Chart} xs=${edges} ys=${[0, ...kept.map((count, i) => count + pruned[i])]} legend=${[["for", "Kept"], ["against", "Pruned"]]}
      xLabel="log10 of the share of photos on which it fires" yLabel="Latents">${blocks}<//>`;
}

/** @param {{discovery: Discovery}} props */
function Pruning({ discovery: { curve, cutoff } }) {
  const loss = curve.map((cut) => [cut.latents, Math.max(0, 100 * cut.recovered_loss)]);
  const accuracy = curve.map((cut) => [cut.latents, Math.max(0, 100 * cut.recovered_accuracy)]);
  const chosen = loss[curve.findIndex((cut) => cut.cutoff === cutoff)];
  /** @param {Scale} x @param {Scale} y */
  const marks = (x, y) => [
    line(loss, x, y, "for"),
    line(accuracy, x, y, "against dashed"),
    dot(chosen, x, y, "Chosen"),
  ];
  return html`
    <${Chart} xs=${loss.map(([latents]) => latents)} ys=${[...loss, ...accuracy].map(([, value]) => value)} xLabel="Latents kept"
      yLabel="% of the black box" legend=${[["for", "Recovered loss"], ["against dashed", "Recovered accuracy"]]}>${marks}<//>
    <${Note}>The dot is the cut: latents that fire on under ${cutoff} training photos go.<//>`;
}

export function DiscoveryView() {
  const { discovery, metrics } = useAround().run;
  if (!discovery)
    return html`<${Heading} title="Discovery">The method ${metrics.method} does not discover concepts in the black box.<//>`;
  const { sae } = metrics;
  const trials = discovery.trials.map(({ width, penalty, focus, quality }) => [
    `${width} latents${width === sae.width && penalty === sae.penalty && focus === sae.focus ? " (chosen)" : ""}`,
    ...[penalty.toPrecision(2), focus, fixed(quality.l2), fixed(quality.l0, 1)],
    ...[quality.recovered_loss, quality.recovered_accuracy, quality.recovered_balanced_accuracy].map((x) => percent(x)),
  ]);
  return html`
    <${Heading} title="Discovery">A sparse autoencoder splits the black box's features into latents, from which the concepts are made.<//>
    <${Card} kind="figures">
      <${Figure} label="Latents kept" value="${sae.kept} of ${sae.width}">${sae.dead} never fire<//>
      <${Figure} label="Active per photo (L0)" value=${fixed(sae.pruned.l0, 1)}>Squared error ${percent(sae.pruned.l2)} of the variance<//>
      <${Figure} label="Recovered loss" value=${percent(sae.pruned.recovered_loss)}>${percent(sae.recovered_loss)} before pruning<//>
      <${Figure} label="Recovered accuracy" value=${percent(sae.pruned.recovered_accuracy)}>${percent(sae.pruned.recovered_balanced_accuracy)} balanced<//>
    <//>
    <div class="columns">
      <${Card} title="How often latents fire"><${Density} discovery=${discovery} /><//>
      <${Card} title="What pruning costs"><${Pruning} discovery=${discovery} /><//>
    </div>
    <${Card} title="Autoencoders tried">
      <${Table} header=${["Width", "Penalty", "Focus", "L2", "L0", "Recovered loss", "Accuracy", "Balanced"]} rows=${trials} />
    <//>`;
}
