import { spaced } from "report/format.js";

/** @param {string} text */
export const folded = (text) => spaced(text).trim().toLowerCase();

/**
 * From 0 for the same text to 4 for a part of a word; Infinity if it does not match.
 * @param {string} wanted Folded. @param {string} text
 */
function distance(wanted, text) {
  const own = folded(text);
  if (own === wanted) return 0;
  const words = ` ${own.replace(/[^\p{L}\p{N}]+/gu, " ")} `;
  if (words.includes(` ${wanted} `)) return own.startsWith(wanted) ? 1 : 2;
  if (words.includes(` ${wanted}`)) return 3;
  return wanted.split(/\s+/).every((word) => own.includes(word)) ? 4 : Infinity;
}

/**
 * Return the items that match, the closest first and otherwise in their order.
 * @template T
 * @param {T[]} items @param {string} query
 * @param {(item: T) => string[]} texts An item's name, then other texts, which count less.
 */
export function search(items, query, texts) {
  const wanted = folded(query);
  if (!wanted) return items;
  return items
    .map((item) => ({ item, rank: Math.min(...texts(item).map((text, i) => distance(wanted, text) + (i ? 5 : 0))) }))
    .filter(({ rank }) => rank < Infinity)
    .sort((a, b) => a.rank - b.rank)
    .map(({ item }) => item);
}
