import { percent, plainEdit, points, spaced } from "report/format.js";
import { html, Note, Paged, Table, useAround } from "report/ui.js";

/** The run's edits, the last first, with what they did to accuracy. Those of one refit share a row. */
export function Edits() {
  const { metrics, accuracies } = useAround().run;
  /** @type {Content[][]} */
  const rows = [];
  let [together, before] = [/** @type {Content[]} */ ([]), accuracies[0]];
  for (const [i, edit] of metrics.edits.entries()) {
    const after = accuracies[i + 1];
    together.push(html`<div>${i + 1}. ${plainEdit(edit)}</div>`);
    if (after == null && i + 1 < metrics.edits.length) continue;
    const joint =
      together.length > 1 && before != null && html`<${Note}>from these ${together.length} edits together<//>`;
    rows.push([
      together.reverse(),
      percent(after),
      before == null || after == null ? "" : [points(after - before), joint],
    ]);
    [together, before] = [[], after];
  }
  /** @param {Content[][]} shown */
  const table = (shown) =>
    html`<${Table} header=${["Edit", `Test ${spaced(metrics.main_measure)}`, "Change"]} rows=${shown} stacked />`;
  return html`<${Paged} items=${rows.reverse()} size=${20} noun="change">${table}<//>`;
}
