import { spaced } from "report/format.js";

/** @param {string} text */
export const folded = (text) => spaced(text).trim().toLowerCase();

/** What a word and its plural begin with. `workbench/snapshot.py` does the same. @param {string} word */
const stem = (word) => word.replace(/(?<=...)(ies|ves|es|s|y|fe|f|e)$/, "");

/**
 * Return the items that match, in their order. Unless that was `chosen`, those whose name matches come first.
 * @template T
 * @param {T[]} items @param {string} query
 * @param {(item: T) => string[]} texts An item's name, and then other texts that may match.
 */
export function search(items, query, texts, chosen = false) {
  const wanted = folded(query);
  if (!wanted) return items;
  const words = wanted.split(/\s+/);
  /** @param {string} text @param {string[]} parts */
  const has = (text, parts) => parts.every((part) => folded(text).includes(part));
  const stems = words.map(stem);
  const matches = items.filter((item) => texts(item).some((text) => has(text, stems)));
  /** @param {T} item */
  const rank = (item) => {
    const [name] = texts(item);
    return Number(folded(name) === wanted) + Number(has(name, words)) + Number(has(name, stems));
  };
  return chosen ? matches : matches.sort((a, b) => rank(b) - rank(a));
}
