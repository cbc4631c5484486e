import { link } from "report/address.js";
import { Chart, dot, line } from "report/charts.js";
import { Edits } from "report/edits.js";
import { suspects } from "report/findings.js";
import { counted, fixed, percent, points, spaced, sum } from "report/format.js";
import { Groups } from "report/groups.js";
import { howOftenRight, standing } from "report/names.js";
import { Card, Heading, html, Note, Table, useAround } from "report/ui.js";

/** @typedef {import("report/charts.js").Scale} Scale */

/** @param {Run} run */
export const datasetTitle = ({ name, settings, classes }) =>
  [name, settings.domain].filter(Boolean).join(": ") ||
  classes.slice(0, 3).join(", ") + (classes.length > 3 ? ", …" : "");

/** @param {Run} run */
const inUse = (run) => run.concepts.filter((concept) => concept.classes.length);

function Accuracy() {
  const { metrics: m } = useAround().run;
  const [measure, balanced] = [m.main_measure, m.main_measure === "balanced_accuracy"];
  const gap = 100 * (m[measure] - m.black_box[measure]);
  const compared = Math.abs(gap) < 0.05 ? "the same" : `${fixed(Math.abs(gap), 1)} points ${gap < 0 ? "more" : "less"}`;
  return html`
    <${Card} title="How accurate is it?" kind="answer">
      <strong>${percent(m[measure])}</strong>
      <p>of ${counted(m.photos, "test photo")} get the right class${balanced && ", with every class weighed alike"}, from about ${counted(Math.max(1, Math.round(m.ncc_predicted_class)), "concept")} each.
        ${" "}The black box gets ${percent(m.black_box[measure])}, which is ${compared}.
        ${" "}The two agree on ${percent(m.agreement)}${m.black_box_mistakes ? `, and this model repeats ${Math.round((m.mistakes_repeated ?? 0) * m.black_box_mistakes)} of the black box's ${counted(m.black_box_mistakes, "mistake")}` : ""}.</p>
      ${m.target && html`<p>That is at its <a href="#target">target</a>${m.without_target && `; without it, ${percent(m.without_target[measure])}`}.</p>`}
      <${Note}>With 95% confidence, ${m[`${measure}_interval`].map((x) => percent(x)).join(" to ")}.${m.baseline && ` Always answering ${m.baseline.label} gets ${percent(m.baseline[measure])}.`}<//>
    <//>`;
}

/** The parts of what speaks for the test photos' decisions. */
const SUPPORT = {
  passed: "checked words",
  weak: "unchecked words",
  pattern: "patterns with a place",
  whole: "whole-photo patterns",
};

/** @param {Concept} concept @returns {keyof SUPPORT} */
function partOf({ unnamed, confirmed, located }) {
  if (unnamed) return located ? "pattern" : "whole";
  return confirmed ? "passed" : "weak";
}

/** The answer, and the step that would improve it most. @param {Record<string, number>} shares */
function trust({ passed, weak, pattern, whole }) {
  if (passed >= 0.8 * (passed + weak + pattern + whole) && passed > 0)
    return ["Mostly", "A person has checked the names that carry most of the decisions.", "Review the rest"];
  if (passed > 0)
    return [
      "In part",
      "Trust those that a person has checked, and go by the pictures for the rest.",
      "Go on with the review",
    ];
  if (weak > 0) return ["Not yet", "No person has checked them, so go by the pictures.", "Check the names"];
  return ["No names yet", "The model decides by patterns, which are shown by example.", "Name the patterns"];
}

function Names() {
  const { run, source } = useAround();
  const shares = { passed: 0, weak: 0, pattern: 0, whole: 0 };
  for (const concept of run.concepts) shares[partOf(concept)] += concept.support ?? 0;
  const parts = Object.entries(shares).map(([kind, share]) => ({
    kind,
    share,
    label: SUPPORT[/** @type {keyof SUPPORT} */ (kind)],
  }));
  const rest = 1 - sum(Object.values(shares));
  if (rest >= 0.005) parts.push({ kind: "unchecked", share: rest, label: "the absence of concepts" });
  const measured = run.metrics.named_share != null;
  const [answer, reason, step] = measured
    ? trust(shares)
    : ["Not measured", "Any edit or fit measures it.", "Check the names"];
  return html`
    <${Card} title="Can the names be trusted?" kind="answer trust">
      <strong>${answer}</strong>
      <p>${reason}${measured && " What speaks for the decisions comes from:"}</p>
      ${
        measured &&
        html`
        <div class="shares" aria-hidden="true">${parts.map(({ kind, share }) => share > 0 && html`<span class=${kind} style=${{ flexGrow: share }} />`)}</div>
        <p class="legend support">${parts.map(({ kind, label, share }) => html`<span class=${kind}>${percent(share, 0)} ${label}</span>`)}</p>`
      }
      <p>Next: ${source.complete ? html`<a href="#review">${step}</a>` : html`${step}, with <code>mcbm workbench RUN</code>`}.</p>
      ${run.metrics.names_right && html`<p class="truth note">${howOftenRight(run.metrics.names_right, "the names are")}</p>`}
      ${run.estimated && html`<${Note}>${run.estimated}<//>`}
    <//>`;
}

/** What deserves a look, the most pressing first: an address, its text and a remark. @param {Run} run */
function firstLooks(run) {
  const { findings, classes, confusions } = run;
  const mistakes = confusions.filter(([truth, label]) => truth !== label);
  const current = findings?.outdated ? null : findings;
  const [weak, shortcuts] = [inUse(run).filter((c) => standing(c) === "weak"), suspects(current)];
  const [slice, doubts] = [current?.slices[0], findings?.totals.doubtful_labels];
  return [
    findings?.outdated && ["#findings", "Inspect the model again", "since the findings are of an earlier one."],
    shortcuts.length > 0 && [
      "#findings",
      counted(shortcuts.length, "possible shortcut"),
      `${shortcuts.length > 1 ? "sway the model, the first" : "sways the model"} towards ${shortcuts[0].label}.`,
    ],
    slice && [
      link("findings", { kind: "slices" }),
      `Photos with ${slice.description}`,
      `score only ${percent(slice.accuracy, 0)}.`,
    ],
    weak.length > 0 && [
      link("concepts", { show: "weak", use: "used" }),
      counted(weak.length, "weak name"),
      "may not say what the model sees.",
    ],
    mistakes.length > 0 && [
      link("photos", { show: "mistakes" }),
      counted(sum(mistakes.map(([, , n]) => n)), "mistake"),
      `on test photos, most often ${classes[mistakes[0][0]]} taken for ${classes[mistakes[0][1]]}.`,
    ],
    doubts && [link("findings", { kind: "labels" }), counted(doubts, "label"), "may be wrong."],
    !findings && ["#findings", "Look for shortcuts", "and wrong labels, which has not been done yet."],
    ["#concepts", "The most used concepts", "should show something real."],
  ]
    .filter((look) => Array.isArray(look))
    .slice(0, 4);
}

function Curve() {
  const { metrics: m } = useAround().run;
  const levels = Object.values(m.by_ncc)
    .map((at) => [at.ncc, 100 * at[m.main_measure]])
    .sort((a, b) => a[0] - b[0]);
  const [box, widest] = [100 * m.black_box[m.main_measure], levels[levels.length - 1][0]];
  /** @param {Scale} x @param {Scale} y */
  const marks = (x, y) => [
    line(
      [
        [0, box],
        [widest, box],
      ],
      x,
      y,
      "neutral dashed",
    ),
    line(levels, x, y, "for"),
    levels.map((point) => dot(point, x, y, `${fixed(point[0], 1)} concepts: ${fixed(point[1], 1)}%`)),
  ];
  return html`
    <${Chart} xs=${[0, widest]} ys=${[box - 2, Math.min(100, box + 1), ...levels.map(([, accuracy]) => accuracy)]} xLabel="Concepts per decision"
      yLabel="Test ${spaced(m.main_measure)}, %" legend=${[["for", "Concept model"], ["neutral dashed", "Black box"]]}>${marks}<//>`;
}

function Figures() {
  const { metrics: m } = useAround().run;
  const controls = Object.entries(m.controls).map(([name, control]) => [
    spaced(name),
    percent(control[m.main_measure]),
    points(control.earned) + (control.earned > 0 && control.significant === false ? ", which may be chance" : ""),
  ]);
  const rows = [
    ["Accuracy / balanced", `${percent(m.accuracy)} / ${percent(m.balanced_accuracy)}`],
    [`Agreement with the black box (${m.black_box_kind})`, percent(m.agreement)],
    [
      "Concepts in a score: of any class / of the chosen one",
      `${fixed(m.ncc, 1)} / ${fixed(m.ncc_predicted_class, 1)}`,
    ],
    ["Concept ROC-AUC: mean / worst 10%", `${fixed(m.concept_auc.macro)} / ${fixed(m.concept_auc.worst_10)}`],
    ["Calibration error", percent(m.calibration_error)],
    ...(m.unfamiliar == null ? [] : [["Unfamiliar test photos", percent(m.unfamiliar)]]),
    ["Method / concept labels from", `${m.method} / ${m.labelled_by}`],
  ];
  return html`
    <${Note}>A control is a model of the same size, with names that mean nothing. Only accuracy above it speaks for the names.<//>
    ${controls.length ? html`<${Table} header=${["Control", "It scores", "Earned"]} rows=${controls} />` : html`<p>No control was run.</p>`}
    <${Table} header=${["Other figures", "Value"]} rows=${rows} />`;
}

/** @param {object} settings @returns {string[][]} */
const flat = (settings, prefix = "") =>
  Object.entries(settings).flatMap(([name, value]) => {
    if (value?.constructor === Object) return flat(value, `${prefix}${name}.`);
    return value == null ? [] : [[prefix + name, String(value)]];
  });

/** Set a message's flags and commands as code. @param {string} text */
const withCode = (text) =>
  text
    .split(/(`[^`]+`|--[a-z][\w.-]*\w)/)
    .map((part, i) => (i % 2 ? html`<code class="flag">${part.replaceAll("`", "")}</code>` : part));

function Record() {
  const { record, settings } = useAround().run;
  const { recall = {}, accuracy } = record?.target ?? {};
  const aims = [
    ...Object.entries(recall).map(([label, share]) => `recall ${share} for ${label}`),
    accuracy && `accuracy ${accuracy}`,
  ];
  const rows = record && [
    ["Version of mcbm", `${record.version}; fitted by ${record.fitted_by_version ?? "an earlier one"}`],
    [`Fingerprint of the ${counted(record.photos, "photo")}, with labels and splits`, record.photos_fingerprint],
    ["Checksum of the backbone", record.backbone_checksum],
    ["Target", aims.filter(Boolean).join(", ") || "none"],
    ...record.edits.map(({ edit, date, applied }, i) => [
      `Edit ${i + 1}, ${date ?? "undated"}`,
      edit + (applied ? "" : " (set aside)"),
    ]),
  ];
  return html`
    <details class="card record"><summary>Settings, and what made this model</summary>
      ${rows && html`<${Table} header=${["Record", "Value"]} rows=${rows} stacked />`}
      <${Table} header=${["Setting", "Value"]} rows=${flat(settings)} />
    </details>`;
}

export function Overview() {
  const { run } = useAround();
  const { metrics, counts } = run;
  return html`
    <${Heading} title=${datasetTitle(run)}>
      <a href="#classes">${counted(run.classes.length, "class", "classes")}</a> and <a href="#concepts">${counted(run.concepts.length, "concept")}</a>,
      ${" "}from ${counted(counts.train + counts.val, "photo")}. The black box is the classifier that this model explains and replaces.
    <//>
    ${metrics.at_chance && html`<${Card} title="It may have learned nothing" kind="warning"><p>${withCode(metrics.at_chance)}</p><//>`}
    <div class="answers">
      <${Accuracy} /><${Names} />
      <${Card} title="What to look at first" kind="answer">
        <ol>${firstLooks(run).map(([href, text, remark]) => html`<li><a href=${href}>${text}</a> ${remark}</li>`)}</ol>
      <//>
    </div>
    ${metrics.warnings.length > 0 && html`<${Card} title="Warnings" kind="warning"><ul>${metrics.warnings.map((text) => html`<li>${withCode(text)}</li>`)}</ul><//>`}
    <${Groups} />
    <div class="columns">
      <${Card} title="Would more concepts a decision help?"><${Curve} /><//>
      <${Card} title="What the concepts earn"><${Figures} /><//>
    </div>
    ${metrics.edits.length > 0 && html`<${Card} title="Edits"><${Edits} /><//>`}
    <${Record} />`;
}
