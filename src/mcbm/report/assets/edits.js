import { percent, points, spaced } from "report/format.js";
import { html, Paged, Table, useAround } from "report/ui.js";

/** The run's edits, the last one first, each with what it did to accuracy. */
export function Edits() {
  const { metrics, accuracies } = useAround().run;
  const rows = metrics.edits.map((edit, i) => {
    const after = accuracies[i + 1];
    const before = accuracies.slice(0, i + 1).findLast((accuracy) => accuracy != null);
    const unmeasured = before == null ? "not measured on this fit and these photos" : "measured with the next";
    if (after == null) return [`${i + 1}. ${edit}`, "", html`<span class="note">${unmeasured}</span>`];
    return [`${i + 1}. ${edit}`, percent(after), before == null ? "" : points(after - before)];
  });
  /** @param {Content[][]} shown */
  const table = (shown) =>
    html`<${Table} header=${["Edit", `Test ${spaced(metrics.main_measure)}`, "Change"]} rows=${shown} stacked />`;
  return html`<${Paged} items=${rows.reverse()} size=${20} noun="edit">${table}<//>`;
}
