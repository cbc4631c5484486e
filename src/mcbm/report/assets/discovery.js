function discovery() {
  const [found, sae] = [data.discovery, data.metrics.sae];
  if (!found) return card("Discovery", note(`The method ${data.metrics.method} does not discover concepts in the black box.`));
  const block = (x, y, i, from, size, kind) => size > 0 && svg("rect", {
    x: x(found.edges[i]), width: Math.max(1, x(found.edges[i + 1]) - x(found.edges[i]) - 1),
    y: y(from + size), height: y(from) - y(from + size), class: kind,
  }, svg("title", {}, `${size} latents`));
  const density = chart({
    xs: found.edges,
    ys: [0, ...found.kept.map((kept, i) => kept + found.pruned[i])],
    xLabel: "log10 of the share of photos on which it fires",
    yLabel: "Latents",
    legend: [["for", "Kept"], ["against", "Pruned"]],
    marks: (x, y) => found.kept.map((kept, i) =>
      [block(x, y, i, 0, found.pruned[i], "against"), block(x, y, i, found.pruned[i], kept, "for")]),
  });
  const series = (name) => found.curve.map((cut) => [cut.latents, Math.max(0, 100 * cut[name])]);
  const [loss, accuracy] = [series("recovered_loss"), series("recovered_accuracy")];
  const chosen = loss[found.curve.findIndex((cut) => cut.cutoff === found.cutoff)];
  const pruning = chart({
    xs: loss.map(([latents]) => latents),
    ys: [...loss, ...accuracy].map(([, value]) => value),
    xLabel: "Latents kept",
    yLabel: "% of the black box",
    legend: [["for", "Recovered loss"], ["against dashed", "Recovered accuracy"]],
    marks: (x, y) => [line(loss, x, y, "for"), line(accuracy, x, y, "against dashed"), dot(chosen, x, y, "Chosen")],
  });
  const trials = found.trials.map(({ width, penalty, focus, quality: q }) => [
    width, penalty.toPrecision(2), focus, fixed(q.l2), fixed(q.l0, 1),
    ...[q.recovered_loss, q.recovered_accuracy, q.recovered_balanced_accuracy].map(percent),
    width === sae.width && penalty === sae.penalty && focus === sae.focus ? "✓ chosen" : "",
  ]);
  return [
    el("div", { class: "tiles" },
      tile("Latents kept", `${sae.kept} of ${sae.width}`, `${sae.dead} never fire`),
      tile("Active per photo (L0)", fixed(sae.pruned.l0, 1), `Squared error ${percent(sae.pruned.l2)} of the variance`),
      tile("Recovered loss", percent(sae.pruned.recovered_loss), `${percent(sae.recovered_loss)} before pruning`),
      tile("Recovered accuracy", percent(sae.pruned.recovered_accuracy), `${percent(sae.pruned.recovered_balanced_accuracy)} balanced`)),
    el("div", { class: "columns" },
      card("How often latents fire", density),
      card("What pruning costs", pruning, note(`The dot is the cut: latents that fire on under ${found.cutoff} training photos go.`))),
    card("Autoencoders tried", table(["Width", "Penalty", "Focus", "L2", "L0", "Recovered loss", "Accuracy", "Balanced", ""], trials)),
  ];
}
