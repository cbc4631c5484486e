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

/** A class's reasons: its present concepts, or the normal class's absent ones. @param {Run} run @param {number[]} values @param {number} label */
const reasons = ({ concepts, head }, values, label) =>
  head.weights[label].filter(([k, weight]) => {
    const { border } = concepts[k];
    const found = values[k] > Math.max(0, border);
    return weight * values[k] > 0 && (found || (label === head.normal && values[k] < Math.min(0, border)));
  });

/** How much of what speaks for a class comes from reasons of a standing. @param {Run} run @param {number[]} values @param {number} label @param {"named" | "confirmed"} standing */
export function shareOf(run, values, label, standing) {
  const total = (/** @type {number[][]} */ pairs) => sum(pairs.map(([k, weight]) => Math.max(0, weight * values[k])));
  const inWords = reasons(run, values, label).filter(([k]) => run.concepts[k][standing]);
  return total(inWords) / (total(run.head.weights[label]) || 1);
}

/** Why a person should look at a photo, if they should. @param {Run} run @param {number[]} values @param {boolean | null} [unfamiliar] */
export function doubt(run, values, unfamiliar) {
  const { label, runnerUp, logits } = decide(run.head, values);
  if (unfamiliar) return "unlike the training photos";
  if (!reasons(run, values, label).length) return "no concept speaks for it";
  return logits[label] - logits[runnerUp] < run.head.leastLead ? "too close to call" : null;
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
