// The arithmetic of model/explanation.py, so that a decision can follow the reader's changes.

import { percent, sum } from "report/format.js";

/** @param {Run["head"]} head @param {number[]} values */
export function decide({ weights, bias, temperature }, values) {
  const logits = weights.map((ofClass, c) => bias[c] + sum(ofClass.map(([k, weight]) => weight * values[k])));
  const ranked = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
  const odds = logits.map((logit) => Math.exp((logit - logits[ranked[0]]) / temperature));
  const total = sum(odds);
  return {
    label: ranked[0],
    runnerUp: ranked[1],
    logits,
    probabilities: odds.map((odd) => odd / total),
    /** What each concept adds to a class's logit. @param {number} c */
    shares: (c) => new Map(weights[c].map(([k, weight]) => [k, weight * values[k]])),
  };
}

/** The concepts with the largest shares, of either sign. @param {Map<number, number>} shares @param {number} count */
export const largest = (shares, count) =>
  [...shares]
    .filter(([, share]) => share)
    .sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]))
    .slice(0, count)
    .map(([k]) => k);

/**
 * The value after a change, which is a number, "present" or "absent". A bad one changes nothing.
 * @param {Concept} concept @param {number} value @param {string | undefined} change
 */
export function changed(concept, value, change) {
  if (change === "present") return Math.max(value, concept.present);
  if (change === "absent") return Math.min(value, concept.absent);
  return change && Math.abs(Number(change)) < 1e6 ? Number(change) : value;
}

/** How much of what speaks for a class comes from present concepts of a standing. @param {Concept[]} concepts @param {number[]} values @param {Map<number, number>} shares @param {"named" | "confirmed"} standing */
export function shareOf(concepts, values, shares, standing) {
  const speaking = [...shares].filter(([, share]) => share > 0);
  const inWords = speaking.filter(([k]) => concepts[k][standing] && values[k] > Math.max(0, concepts[k].border));
  return sum(inWords.map(([, share]) => share)) / (sum(speaking.map(([, share]) => share)) || 1);
}

/** A value is measured from the average photo. Unless its border is zero, its sign can differ from presence. @param {Concept} concept @param {number} value */
export function stateOf({ present, absent, sharpness, border }, value) {
  if (value === 0) return "average, so it counts for nothing";
  const reach = value > border ? present - border : border - absent;
  const chance = 1 / (1 + Math.exp((((-sharpness * (present - absent)) / 2) * (value - border)) / reach));
  const sure = percent(Math.min(0.99, Math.max(chance, 1 - chance)), 0);
  if (value > border) return `present (${sure} sure)${value < 0 ? ", yet below average" : ""}`;
  return `absent (${sure} sure)${value > 0 ? ", yet above average" : ""}`;
}
