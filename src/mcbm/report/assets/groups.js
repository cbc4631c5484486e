// Results for each value of each column that `mcbm evaluate --metadata` was given.

import { withInterval } from "report/format.js";
import { Badge, Card, html, Table, useAround } from "report/ui.js";

const MOST_CLASSES = 4; // that all get a column; of more, only those in which a group is worse

/** @param {{column: string, groups: [string, Group][]}} props */
function Column({ column, groups }) {
  const { classes } = useAround().run;
  const shown = classes.filter(
    (label) =>
      classes.length <= MOST_CLASSES || groups.some(([, group]) => group.worse_in.includes(`recall of ${label}`)),
  );
  /** @param {Group} group @param {string} measure */
  const mark = (group, measure) => group.worse_in.includes(measure) && html` <${Badge} kind="weak">clearly worse<//>`;
  const rows = groups.map(([value, group]) => [
    value,
    group.photos,
    [withInterval(group.accuracy, group.accuracy_interval), mark(group, "accuracy")],
    ...shown.map(
      (label) =>
        Object.hasOwn(group.recall, label) && [
          `${withInterval(group.recall[label], group.recall_interval[label])} of ${group.photos_by_class[label]}`,
          mark(group, `recall of ${label}`),
        ],
    ),
  ]);
  return html`<${Table} header=${[column, "Test photos", "Accuracy (95% interval)", ...shown.map((label) => `Recall of ${label}`)]} rows=${rows} />`;
}

export function Groups() {
  const { groups } = useAround().run;
  if (!groups.length) return null;
  return html`<${Card} title="Results by group" kind="groups">${groups.map(([column, values]) => html`<${Column} column=${column} groups=${values} />`)}<//>`;
}
