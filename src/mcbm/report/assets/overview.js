function overview() {
  const m = data.metrics;
  const measure = m.main_measure;
  const range = (figures) => figures[`${measure}_interval`].map(percent).join(" to ");
  const levels = Object.values(m.by_ncc).map((at) => [at.ncc, 100 * at[measure]]);
  const box = 100 * m.black_box[measure];
  const curve = chart({
    xs: [0, ...levels.map(([ncc]) => ncc)],
    ys: [box - 2, Math.min(100, box + 1), ...levels.map(([, accuracy]) => accuracy)],
    xLabel: "Contributing concepts (NCC)",
    yLabel: `Test ${spaced(measure)}, %`,
    legend: [["for", "Concept model"], ["neutral dashed", "Black box"]],
    marks: (x, y) => [
      line([[0, box], [levels.at(-1)[0], box]], x, y, "neutral dashed"),
      line(levels, x, y, "for"),
      levels.map((point) => dot(point, x, y, `NCC ${fixed(point[0], 1)}: ${fixed(point[1], 1)}%`)),
    ],
  });
  const controls = Object.entries(m.controls).map(([name, control]) =>
    [spaced(name), percent(control[measure]), `${signed(100 * control.earned, 1)} points`]);
  const flat = (object, prefix = "") => Object.entries(object).flatMap(([name, value]) =>
    value?.constructor === Object ? flat(value, `${prefix}${name}.`) : value == null ? [] : [[prefix + name, String(value)]]);
  const bullets = (items) => el("ul", {}, items.map((item) => el("li", {}, item)));
  return [
    m.warnings.length > 0 && el("section", { class: "card warning" }, el("h2", {}, "Read this first"), bullets(m.warnings)),
    el("div", { class: "tiles" },
      tile(`Test ${spaced(measure)}`, percent(m[measure]), `95% interval ${range(m)}`),
      tile(`Black box (${m.black_box_kind})`, percent(m.black_box[measure]), `The two agree on ${percent(m.agreement)} of photos`),
      tile("Concepts per decision (NCC)", fixed(m.ncc, 1), `${fixed(m.ncc_predicted_class, 1)} for the predicted class`),
      tile("Concepts in use", `${m.concepts_used} of ${m.concepts}`, m.unchecked_names_used === m.concepts_used
        ? "Their names are not checked"
        : `${m.weak_names_used} of them with weak names${m.unchecked_names_used ? `, ${m.unchecked_names_used} not checked` : ""}`)),
    el("div", { class: "columns" },
      card("Accuracy against conciseness", curve),
      card("What the concepts earn",
        note("Each control has as many concepts and the same NCC, but names that mean nothing. Only accuracy above it speaks for the names."),
        controls.length ? table(["Control", `Test ${spaced(measure)}`, "Earned"], controls) : note("No control was run."),
        table(["Other figures", ""], [
          ["Accuracy / balanced", `${percent(m.accuracy)} / ${percent(m.balanced_accuracy)}`],
          ["Concept ROC-AUC: mean / worst 10%", `${fixed(m.concept_auc.macro)} / ${fixed(m.concept_auc.worst_10)}`],
          ["Calibration error", percent(m.calibration_error)],
          ["Test photos", m.photos],
          ["Concept labels from", m.labelled_by],
        ]))),
    m.edits.length > 0 && card("Edits", bullets(m.edits)),
    el("details", { class: "card" }, el("summary", {}, "Settings"), table(["Setting", "Value"], flat(data.settings))),
  ];
}
