// A concept that has no proven name is shown by example.

import { ClassLink } from "report/names.js";
import { html } from "report/ui.js";

/** Like patches of training photos, and the classes that it is mostly seen in. @param {{concept: Concept}} props */
export function Patches({ concept: { name, named, unnamed, located, patches, seen_in: classes } }) {
  if (named || !(unnamed || patches.length)) return null;
  return html`
    <div class="patches">
      <span>${patches.map((patch) => html`<img src=${patch} alt="${located ? "A patch of a" : "A"} training photo with ${name}" />`)}</span>
      ${classes.length > 0 && html`<small>Mostly seen in ${classes.map((label, i) => html`${i > 0 && ", "}<${ClassLink} name=${label} />`)}</small>`}
    </div>`;
}
