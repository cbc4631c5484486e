// Concepts, classes and regions as links, and how far a concept's name can be trusted.

import { link } from "report/address.js";
import { between, counted, fixed, percent, signed } from "report/format.js";
import { Badge, html, joined, useAround } from "report/ui.js";

/** A name that scores below zero is never shown as passed. @param {Concept} concept */
export function standing(concept) {
  if (concept.unnamed) return "pattern";
  if (concept.weak || (!concept.too_few && (concept.name_score ?? 0) < 0)) return "weak";
  return concept.checked ? "passed" : "unchecked";
}

/** @param {{concept: Concept}} props */
export function Standing({ concept }) {
  const kind = standing(concept);
  if (kind === "passed") return concept.confirmed ? html`<${Badge} kind="passed">confirmed<//>` : null;
  const weak = concept.weak ? "weak name" : "below its baseline";
  return html`<${Badge} kind=${kind}>${{ weak, pattern: "no name yet", unchecked: concept.too_few ? "too few answers to tell" : "not checked" }[kind]}<//>`;
}

/** The name score as the subtraction that it is. @param {Concept} concept */
export function nameScore(concept) {
  const { name_score: score, name_auc: auc, random_word_auc: random, unnamed, by_people } = concept;
  if (score == null || auc == null)
    return unnamed ? "A pattern that the black box has learned. There is no word for it." : "The name was not checked.";
  const baseline = auc - score;
  const what = random != null && random >= baseline - 1e-6 ? "a lucky random word" : "the floor";
  const shown = Number(fixed(auc)) - Number(fixed(baseline));
  // More digits where two would hide the sign.
  const digits = Math.abs(shown) < 0.005 ? 3 : 2;
  const difference = Number(fixed(auc, digits)) - Number(fixed(baseline, digits));
  const measured = `${fixed(auc, digits)}${between(concept.name_auc_interval)} ${by_people ? "against people's answers" : "for this name"}`;
  return `Name score ${signed(difference, digits)}: ${measured}, less ${fixed(baseline, digits)} for ${what}.${concept.too_few ? " There are too few answers to tell it from chance." : ""}`;
}

/** How often a name is true where it is cited. @param {Truth | null} truth @param {string} subject */
export const howOftenRight = (truth, subject) =>
  truth
    ? `When cited, ${subject} right ${percent(truth.share, 0)} of the time (${truth.interval.map((end) => percent(end, 0)).join(" to ")}), by people's labels of ${counted(truth.photos, "test photo")}.`
    : `Nobody has checked on test photos how often ${subject} right when cited.`;

/** Who checked the names. @param {Concept[]} concepts */
export function judge(concepts) {
  if (concepts.some((c) => c.evidence === "consistency" && !c.by_people)) {
    return "The model that chose the names also judged them, so a score shows consistency, not truth.";
  }
  if (!concepts.some((c) => c.name_score != null)) return "No judge has scored these names, so go by the pictures.";
  return concepts.every((c) => c.by_people || c.name_score == null)
    ? "The check is against people's answers."
    : "An independent annotator was the judge.";
}

/** @param {{name: string, marked?: boolean}} props */
export function ConceptLink({ name, marked = true }) {
  const concept = useAround().run.concepts.find((other) => other.name === name);
  if (!concept) return name;
  return html`<a href=${link("concept", { name })}>${name}</a>${marked && html` <${Standing} concept=${concept} />`}`;
}

/** A name such as "012.Yellow_headed_Blackbird" may break between its words. @param {string} name */
export const breakable = (name) => joined(name.split(/(?<=[_/])|(?<=\.)(?=\D)/), html`<wbr />`);

/** @param {{name: string}} props */
export const ClassLink = ({ name }) => html`<a href=${link("class", { name })}>${breakable(name)}</a>`;

/** @param {Region} region */
export const regionTitle = ({ id, name, joined: others }) =>
  name
    ? `${name} (region${others.length ? "s" : ""} ${[id, ...others].sort((a, b) => a - b).join(" and ")})`
    : `Region ${id}`;

/** @param {{id: number}} props */
export function RegionLink({ id }) {
  const { name } = useAround().run.regions[id - 1];
  return html`<a href=${link("region", { id })}>${name ?? `region ${id}`}</a>`;
}
