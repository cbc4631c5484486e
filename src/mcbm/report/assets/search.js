import { spaced } from "report/format.js";

/** @param {string} text */
export const folded = (text) => spaced(text).trim().toLowerCase();

/**
 * Return the items that match, in their order. Unless that was `chosen`, an exact name comes first.
 * @template T
 * @param {T[]} items @param {string} query
 * @param {(item: T) => string[]} texts An item's name, and then other texts that may match.
 */
export function search(items, query, texts, chosen = false) {
  const wanted = folded(query);
  if (!wanted) return items;
  const words = wanted.split(/\s+/);
  const matches = items.filter((item) =>
    texts(item).some((text) => words.every((word) => folded(text).includes(word))),
  );
  const exact = (/** @type {T} */ item) => Number(folded(texts(item)[0]) === wanted);
  return chosen ? matches : matches.sort((a, b) => exact(b) - exact(a));
}
