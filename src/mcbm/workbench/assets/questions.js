// A page of photos to answer, by mouse or by keys.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { arrowKeys, Picture } from "report/pictures.js";
import { html } from "report/ui.js";

/** @type {{verdict: Verdict, label: string, text: string, keys: string[]}[]} */
const CHOICES = [
  { verdict: true, label: "Yes", text: "Yes", keys: ["y", "1"] },
  { verdict: false, label: "No", text: "No", keys: ["n", "2"] },
  { verdict: null, label: "Cannot tell", text: "?", keys: ["c", "?", "3"] },
];

/** @param {{photo: Photo, map?: Light | null, box?: Box, verdict?: Verdict, current: boolean, onAnswer: (verdict: Verdict) => void, onFocus: () => void, onEnlarge: () => void}} props */
function Question({ photo, map, box, verdict, current, onAnswer, onFocus, onEnlarge }) {
  const given = CHOICES.find((choice) => choice.verdict === verdict)?.label;
  return html`
    <div class="question" role="group" tabindex=${current ? 0 : -1} aria-label="${photo.name}: ${given ?? "no answer yet"}" data-id=${photo.id} data-answer=${given} onFocusIn=${onFocus}>
      <button type="button" class="enlarge" tabindex="-1" aria-label="Enlarge" onClick=${onEnlarge}><${Picture} photo=${photo} map=${map} box=${box} /></button>
      <div class="choices">${CHOICES.map(
        (choice) => html`
        <button type="button" tabindex="-1" title=${choice.label} aria-label=${choice.label} aria-pressed=${choice.verdict === verdict} onClick=${() => onAnswer(choice.verdict)}>${choice.text}</button>`,
      )}
      </div>
    </div>`;
}

const STEP = 0.02; // of the photo, or five times that with Shift
/** @type {Record<string, Point>} */
const MOVES = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

/** @param {Point | null} [point] @returns {Box | undefined} */
const boxAround = (point) => (point ? [point[0] - 0.02, point[1] - 0.02, point[0] + 0.02, point[1] + 0.02] : undefined);

/** Where on its photo a click was, if on one. @param {MouseEvent} event @returns {Point | undefined} */
function pointOf({ target, clientX, clientY }) {
  const frame = /** @type {Element} */ (target).closest(".frame")?.getBoundingClientRect();
  return frame && [(clientX - frame.left) / frame.width, (clientY - frame.top) / frame.height];
}

/**
 * `points` is null if the run cannot learn from them. `onNext` says whether it went to another page.
 * @param {{photos: Photo[], answers: Map<number, Verdict>, points: Lesson["points"] | null, maps: Lesson["maps"], lit: boolean, setLit: (lit: boolean) => void, large: boolean, setLarge: (large: boolean) => void, onAnswer: (photo: Photo, verdict: Verdict, point?: Point) => void, onNext: () => Promise<boolean>}} props
 */
export function Questions({ photos, answers, points, maps, lit, setLit, large, setLarge, onAnswer, onNext }) {
  const open = photos.filter((photo) => !answers.has(photo.id));
  const leaving = useRef(false); // A key that is meant for the next page must not change this one.
  const [at, setAt] = useState(Math.max(0, photos.indexOf(open[0])));
  const [grid, dialog] = [
    useRef(/** @type {HTMLElement | null} */ (null)),
    useRef(/** @type {HTMLDialogElement | null} */ (null)),
  ];
  const onward = useRef(/** @type {HTMLElement | null} */ (null));
  // Keys can come faster than the page is redrawn. Past the last photo, they answer nothing.
  const cursor = useRef(at);
  const shown = photos[Math.min(at, photos.length - 1)];
  const [aim, redraw] = [useRef(/** @type {Point | null} */ (null)), useState(0)[1]];
  /** @param {Point | null} target */
  const aimAt = (target) => {
    aim.current = target;
    redraw((count) => count + 1);
  };
  /** @param {number} i */
  const point = (i) => {
    if (i !== cursor.current) aimAt(null);
    cursor.current = i;
    setAt(i);
  };
  /** @param {number} i @param {FocusOptions} [options] */
  const focus = (i, options) => {
    point(i);
    /** @type {HTMLElement | null} */ (grid.current?.children[i] ?? onward.current)?.focus(options);
  };
  useLayoutEffect(() => focus(at, { preventScroll: true }), []);
  useLayoutEffect(() => {
    if (large) {
      dialog.current?.showModal();
      dialog.current?.focus();
    } else dialog.current?.close();
  }, [large]);
  /** @param {number} i @param {Verdict} verdict */
  const answer = (i, verdict, options = {}) => {
    if (i >= photos.length) return;
    onAnswer(photos[i], verdict, (verdict && aim.current) || undefined);
    focus(i + 1, options);
  };
  /** @param {number} i */
  const enlarge = (i) => {
    point(i);
    setLarge(true);
  };
  const next = async () => {
    if (leaving.current) return;
    leaving.current = true;
    leaving.current = await onNext();
  };
  /** @param {Verdict} verdict */
  const answerLarge = (verdict) => {
    answer(Math.min(cursor.current, photos.length - 1), verdict);
    dialog.current?.focus();
  };
  /** @param {MouseEvent} event */
  const onClick = (event) => {
    const target = points && pointOf(event);
    if (!target) return;
    aimAt(target);
    answerLarge(true);
  };
  const startAiming = () => {
    setLarge(true);
    aimAt(aim.current ? null : (points?.[shown.id] ?? [0.5, 0.5]));
  };
  const onClosed = () => {
    if (!dialog.current?.isConnected) return;
    setLarge(false);
    aimAt(null);
    focus(cursor.current);
  };
  const rest = () => {
    for (const photo of photos) if (!answers.has(photo.id)) onAnswer(photo, false);
    focus(photos.length, { preventScroll: true });
  };
  /** @param {KeyboardEvent} event */
  const onKey = (event) => {
    const key = event.key.toLowerCase();
    const choice = CHOICES.find(({ keys }) => keys.includes(key));
    const target = /** @type {Element} */ (event.target);
    const onControl = target !== onward.current && target.matches("a, button:not([tabindex='-1'])");
    const back = cursor.current === photos.length && (() => focus(photos.length - 1));
    /** @type {Record<string, (() => void) | false>} */
    const others = {
      r: rest,
      p: Boolean(points) && startAiming,
      m: () => setLit(!lit),
      " ": !onControl && (() => setLarge(!large)),
      enter: !onControl && next,
      arrowleft: large ? () => point(Math.max(0, cursor.current - 1)) : back,
      arrowright: large && (() => point(Math.min(photos.length - 1, cursor.current + 1))),
    };
    if (aim.current && MOVES[key]) {
      const [from, step] = [aim.current, event.shiftKey ? 5 * STEP : STEP];
      const [x, y] = MOVES[key].map((move, axis) => Math.min(1, Math.max(0, from[axis] + move * step)));
      event.preventDefault();
      return aimAt([x, y]);
    }
    if (aim.current) others.enter = () => answer(cursor.current, true);
    const action = choice ? () => answer(cursor.current, choice.verdict) : others[key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!event.repeat && !leaving.current) action();
  };
  useLayoutEffect(() => {
    const onOwnKey = (/** @type {KeyboardEvent} */ event) =>
      /** @type {Element} */ (event.target).matches("input:not([type=checkbox])") || onKey(event);
    addEventListener("keydown", onOwnKey);
    return () => removeEventListener("keydown", onOwnKey);
  });
  return html`
    <div class="card">
      <div class="actions">
        <button type="button" aria-pressed=${lit} onClick=${() => setLit(!lit)}>Maps <kbd>M</kbd></button>
        <span class="note">${photos.length - open.length} of ${photos.length} answered</span>
        <button type="button" aria-disabled=${!open.length} onClick=${rest}>No to the rest <kbd>R</kbd></button>
        <button type="button" class="primary" ref=${onward} onClick=${next}>Next page <kbd>Enter</kbd></button>
      </div>
      <div class="questions" ref=${grid} onKeyDown=${arrowKeys(".question")}>${photos.map(
        (photo, i) => html`
        <${Question} photo=${photo} map=${lit ? maps[photo.id] : null} box=${boxAround(points?.[photo.id])} verdict=${answers.get(photo.id)} current=${photo === shown}
          onAnswer=${(/** @type {Verdict} */ verdict) => answer(i, verdict, { preventScroll: true })} onFocus=${() => large || point(i)} onEnlarge=${() => enlarge(i)} />`,
      )}
      </div>
      <dialog ref=${dialog} aria-label="The photo, enlarged" tabindex="-1" onClose=${onClosed}>
        ${
          large &&
          html`
          <div class=${points ? "aimed" : ""} onClick=${onClick}><${Picture} large photo=${shown} map=${lit ? maps[shown.id] : null} box=${boxAround(aim.current ?? points?.[shown.id])} /></div>
          ${points && html`<p class="note">A click on it is a yes with its place. <span class="keys">Or press <kbd>P</kbd>, move the mark with the arrows, and press <kbd>Y</kbd>.</span></p>`}
          <div class="actions">
            <span class="note">${at < photos.length ? `Photo ${at + 1} of ${photos.length}` : "That was the last. Enter brings the next page."}</span>
            ${CHOICES.map(({ verdict, label }) => html`<button type="button" aria-pressed=${answers.get(shown.id) === verdict} onClick=${() => answerLarge(verdict)}>${label}</button>`)}
            <button type="button" onClick=${() => setLarge(false)}>Close</button>
          </div>`
        }
      </dialog>
    </div>`;
}
