// What the browser's tab remembers over a reload. Where storage is forbidden, it remembers nothing.

/** @param {string} name */
const keyOf = (name) => `mcbm ${location.pathname} ${name}`;

/** @template T @param {string} name @param {T} otherwise @returns {T} */
export function recalled(name, otherwise) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)) ?? "null") ?? otherwise;
  } catch {
    return otherwise;
  }
}

/** @param {string} name @param {unknown} value */
export function remember(name, value) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {
    // See above.
  }
}
