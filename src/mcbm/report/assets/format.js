// Numbers and names as text.

/** @typedef {number | null | undefined} Figure */

/** @param {Figure} x */
export const percent = (x, digits = 1) => (x == null ? "n/a" : `${(100 * x).toFixed(digits)}%`);

/** @param {Figure} x */
export const fixed = (x, digits = 2) => (x == null ? "n/a" : x.toFixed(digits));

/** @param {Figure} x */
export function signed(x, digits = 2) {
  if (x == null) return "n/a";
  const size = Math.abs(x).toFixed(digits);
  return Number(size) === 0 ? size : (x > 0 ? "+" : "−") + size;
}

/** @param {Figure} x A difference of two shares. */
export const points = (x, digits = 1) => (x == null ? "n/a" : `${signed(100 * x, digits)} points`);

/** @param {number} count @param {string} noun */
export const counted = (count, noun, plural = `${noun}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;

/** @param {string} name */
export const spaced = (name) => name.replaceAll("_", " ");

/** Orders names, with 2 before 10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

export const SPLITS = { test: "Test", val: "Validation", train: "Training" };

/** @param {number[] | null | undefined} interval */
export const between = (interval) => (interval ? ` (${interval.map((end) => fixed(end)).join(" to ")})` : "");

/** @param {Figure} share @param {number[] | null | undefined} interval */
export const withInterval = (share, interval) =>
  percent(share) + (interval ? ` (${interval.map((end) => percent(end, 0)).join(" to ")})` : "");

/** @type {Record<string, string>} */
export const RULES = {
  for: "may only count for",
  against: "may only count against",
  never: "never counts for or against",
  free: "may count for or against",
};

/** An edit's text, with a rule as a sentence. @param {string} text */
export const plainEdit = (text) =>
  text.replace(
    /(rule) (.*) and (.*): (for|against|never|free)(”?)$/i,
    (_, word, concept, label, rule, end) => `${word} that ${concept} ${RULES[rule]} ${label}${end}`,
  );
