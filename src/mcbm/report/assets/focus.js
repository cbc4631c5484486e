// Keeping the keyboard's focus when the element that has it is drawn anew, or goes.

const CONTROLS = "a, button, input, select, summary, [tabindex]";

/** What a control is known by, from one drawing to the next. @param {Element | null} control */
export const signature = (control) =>
  control?.matches(CONTROLS) && control.tagName !== "MAIN"
    ? `${control.tagName} ${control.getAttribute("aria-label") ?? (control.getAttribute("title") || control.textContent || control.closest("label")?.textContent)}`
    : null;

/** Focus the control that is known by this, and say whether there is one. @param {string | null | undefined} known */
export function focusOn(known, within = /** @type {ParentNode} */ (document)) {
  const match =
    known &&
    [...within.querySelectorAll(CONTROLS)].find(
      (element) => signature(element) === known && element.checkVisibility({ visibilityProperty: true }),
    );
  if (match instanceof HTMLElement) match.focus({ preventScroll: true });
  return Boolean(match);
}

/** The focus goes to the same control if that is there again, and else to what was around it. */
export function keepFocus() {
  let last = { path: /** @type {EventTarget[]} */ ([]), known: /** @type {string | null} */ (null) };
  addEventListener("focusin", (event) => {
    last = { path: event.composedPath(), known: signature(/** @type {Element} */ (event.target)) };
  });
  new MutationObserver(() => {
    if (![document.body, last.path[0]].includes(document.activeElement ?? document.body)) return;
    const around = last.path.find(
      (element) => element instanceof Element && element.checkVisibility({ visibilityProperty: true }),
    );
    if (around === last.path[0] || !(around instanceof HTMLElement)) return;
    if (focusOn(last.known, around)) return;
    if (!around.matches(CONTROLS)) around.tabIndex = -1;
    around.focus({ preventScroll: true });
  }).observe(document.body, { childList: true, subtree: true });
}

/** Scroll so that a control stays under the pointer, whatever its click adds above it. @param {Element} control */
export function holdStill(control) {
  const { top } = control.getBoundingClientRect();
  requestAnimationFrame(() => control.isConnected && scrollBy(0, control.getBoundingClientRect().top - top));
}
