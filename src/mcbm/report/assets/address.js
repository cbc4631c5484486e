// The address holds the place, as in #concept?name=red&page=2, so that it can be reloaded and sent.

import { useLayoutEffect, useState } from "preact/hooks";
import { focusOn, keepFocus, signature } from "report/focus.js";

const CHANGED = "addresschange";

export function address() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/s);
  return { view, params: new URLSearchParams(query) };
}

/** @param {string} name */
export const param = (name) => address().params.get(name) ?? "";

/** @param {string} view @param {Params} changes Empty ones are left out. */
export function link(view, changes = {}, params = new URLSearchParams()) {
  for (const [name, value] of Object.entries(changes)) {
    params.delete(name);
    for (const item of [value ?? ""].flat()) if (item !== "") params.append(name, String(item));
  }
  return `#${view}${params.size ? `?${params}` : ""}`;
}

/** The present place with some changes. @param {Params} changes */
export const here = (changes) => link(address().view, changes, address().params);

/** Go there without a step for the back button. @param {string} target */
export function replace(target) {
  history.replaceState(history.state, "", target);
  dispatchEvent(new Event(CHANGED));
}

/** Redraw whenever the address changes. */
export function useAddress() {
  const [, setHash] = useState(location.hash);
  useLayoutEffect(() => {
    const update = () => setHash(location.hash);
    for (const event of ["hashchange", CHANGED]) addEventListener(event, update);
    update();
  }, []);
  return address();
}

/** After back or a reload, scroll and focus where the reader was, once the photos are there. */
export function keepPlace() {
  keepFocus();
  history.scrollRestoration = "manual";
  let saving = 0;
  const save = () => history.replaceState({ top: scrollY, focus: signature(document.activeElement) }, "");
  const restore = (state = history.state, hash = location.hash, tries = 60) => {
    if (state == null || hash !== location.hash) return;
    scrollTo(0, state.top);
    const idle = document.activeElement?.matches("body, main");
    const focused = !state.focus || !idle || focusOn(state.focus, document.querySelector("main") ?? document);
    if ((Math.abs(scrollY - state.top) > 1 || !focused) && tries) setTimeout(restore, 25, state, hash, tries - 1);
  };
  addEventListener("scroll", () => {
    clearTimeout(saving);
    saving = setTimeout(save, 300);
  });
  addEventListener("click", save, true);
  addEventListener("hashchange", () => {
    clearTimeout(saving);
    setTimeout(restore);
  });
  restore();
}
