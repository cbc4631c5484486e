// The parts that all views are made of. Preact writes every value as text, never as markup.

import htm from "htm";
import { createContext, h } from "preact";
import { useContext, useEffect, useId, useMemo, useRef, useState } from "preact/hooks";
import { here, param, replace } from "report/address.js";
import { byName, counted } from "report/format.js";
import { folded, search } from "report/search.js";

export const html = htm.bind(h);

export const Around = createContext(/** @type {Surroundings | null} */ (null));
export const useAround = () => /** @type {Surroundings} */ (useContext(Around));

/**
 * Load something whenever its key or the model changes. A result for another key is never returned.
 * @template T
 * @param {() => Promise<T>} load @param {unknown} key
 * @returns {{value?: T, error?: string}}
 */
export function useLoad(load, key) {
  const [text, { run }] = [JSON.stringify(key), useAround()];
  const [result, setResult] = useState({ text: "" });
  useEffect(() => {
    let wanted = true;
    load()
      .then(
        (value) => ({ text, value }),
        (error) => ({ text, error: error.message }),
      )
      .then((loaded) => wanted && setResult(loaded));
    return () => {
      wanted = false;
    };
  }, [text, run]);
  return /** @type {{}} */ (result.text === text ? result : {});
}

/**
 * Keep a list still while it is on the screen. An item that leaves it stays in its place, as `settled`.
 * @template T
 * @param {T[]} items @param {(item: T) => string} keyOf
 * @returns {(T & {settled?: boolean})[]}
 */
export function useStill(items, keyOf) {
  const [shown, now] = [useRef(items), new Map(items.map((item) => [keyOf(item), item]))];
  const known = new Set(shown.current.map(keyOf));
  if ([...now.keys()].some((key) => !known.has(key))) shown.current = items;
  return shown.current.map((item) => /** @type {T & {}} */ (now.get(keyOf(item)) ?? { ...item, settled: true }));
}

/** A place for the workbench's controls; the report shows the children. @param {{name: string, children?: Content}} props */
export function Slot({ name, children, ...props }) {
  const Tool = useAround().tools[name];
  return Tool ? h(Tool, props) : children;
}

/** @param {{title: Content, children: Content}} props */
export const Heading = ({ title, children }) =>
  html`<div class="heading"><h1 tabindex="-1">${title}</h1>${children && html`<p class="note">${children}</p>`}</div>`;

/** @param {{title?: Content, kind?: string, id?: string, children: Content}} props */
export const Card = ({ title, kind = "", id, children }) =>
  html`<section class="card ${kind}" id=${id}>${title && html`<h2>${title}</h2>`}${children}</section>`;

/** @param {{children: Content}} props */
export const Note = ({ children }) => html`<p class="note">${children}</p>`;

/** @param {{kind?: string, children: Content}} props */
export const Badge = ({ kind = "", children }) => html`<span class="badge ${kind}">${children}</span>`;

/** @param {{label: string, value: Content, children: Content}} props */
export const Figure = ({ label, value, children }) =>
  html`<div class="figure"><span>${label}</span><strong>${value}</strong><small>${children}</small></div>`;

/** @param {{error?: string}} props */
export const Loading = ({ error }) =>
  error ? html`<p class="problem" role="alert">${error}</p>` : html`<p class="note loading">Loading…</p>`;

/** @param {{what: string}} props */
export const Missing = ({ what }) =>
  html`<${Heading} title="Not found">This model has no ${what}. <a href="#overview">Go to the overview</a>.<//>`;

/** @param {Content[]} items @param {Content} separator */
export const joined = (items, separator = ", ") => items.flatMap((item, i) => (i ? [separator, item] : [item]));

/** On a phone, each row of a `stacked` table becomes a list. @param {{header: Content[], rows: Content[][], stacked?: boolean}} props */
export const Table = ({ header, rows, stacked = header.length > 3 }) => html`
  <table class=${stacked ? "stacked" : ""}>
    <thead><tr>${header.map((cell) => html`<th scope="col">${cell}</th>`)}</tr></thead>
    <tbody>${rows.map(
      (row) => html`
      <tr>${row.map((cell, i) => html`<td data-label=${typeof header[i] === "string" ? header[i] : ""}><div>${cell}</div></td>`)}</tr>`,
    )}
    </tbody>
  </table>`;

/** The first item of the page that the address names. @param {number} size */
export function pageStart(size, name = "page", total = Infinity) {
  const page = Math.min(Number.parseInt(param(name), 10) || 1, Math.ceil(total / size), 1e6);
  return size * (Math.max(1, page) - 1);
}

/** @param {{total: number, size: number, noun: string, plural?: string, name?: string, clamped?: boolean}} props */
export function Pager({ total, size, noun, plural, name = "page", clamped }) {
  const [page, last] = [
    pageStart(size, name, clamped ? total : Infinity) / size + 1,
    Math.max(1, Math.ceil(total / size)),
  ];
  /** @param {MouseEvent & {currentTarget: HTMLElement}} event */
  const toTop = (event) => {
    const [button, list] = [event.currentTarget, event.currentTarget.closest("nav")?.parentElement];
    setTimeout(() => {
      button.focus({ preventScroll: true }); // Some browsers drop the focus when the address changes.
      if (list && list.getBoundingClientRect().top < 0) list.scrollIntoView();
    });
  };
  /** @param {string} label @param {number} to */
  const step = (label, to) => {
    const open = to >= 1 && to <= last;
    return html`<a class="button" href=${here({ [name]: open ? to : page })} aria-disabled=${!open} onClick=${toTop}>${label}</a>`;
  };
  return html`
    <nav class="pager" aria-label="Pages of ${plural ?? `${noun}s`}">
      <span class="note" role="status">${counted(total, noun, plural)}${last > 1 && `, page ${Math.min(page, last)} of ${last}`}</span>
      ${(last > 1 || page > 1) && [step("Previous", Math.min(page - 1, last)), step("Next", page + 1)]}
    </nav>`;
}

/**
 * A long list, a page at a time.
 * @template T
 * @param {{items: T[], size: number, noun: string, plural?: string, name?: string, children: (items: T[]) => Content}} props
 */
export function Paged({ items, children, ...pages }) {
  const start = pageStart(pages.size, pages.name, items.length);
  return html`<div class="paged">${children(items.slice(start, start + pages.size))}<${Pager} clamped total=${items.length} ...${pages} /></div>`;
}

/** @typedef {{currentTarget: HTMLInputElement}} Typed */

/** @param {string} name @returns {(event: Typed) => void} */
const keepAs = (name) => (event) => replace(here({ [name]: event.currentTarget.value, page: null }));

/** A search box whose text is in the address. @param {{label: string}} props */
export const Search = ({ label }) =>
  html`<label class="field wide"><span>${label}</span><input type="search" value=${param("q")} onInput=${keepAs("q")} /></label>`;

/** The option that the address names, or else the first. @template {string} K @param {string} name @param {Record<K, unknown>} options */
export const chosen = (name, options) =>
  /** @type {K} */ (Object.hasOwn(options, param(name)) ? param(name) : Object.keys(options)[0]);

/** A choice that is kept in the address. @param {{label: string, name: string, options: Record<string, string>}} props */
export function Select({ label, name, options }) {
  const id = useId();
  return html`
    <div class="field"><label for=${id}>${label}</label>
      <select id=${id} value=${chosen(name, options)} onChange=${keepAs(name)}>
        ${Object.entries(options).map(([value, text]) => html`<option value=${value}>${text}</option>`)}
      </select>
    </div>`;
}

/**
 * Type one of many names, with suggestions. It acts, and is empty again unless `onChoose` comes to false.
 * @param {{label: string, action: string, names: string[], onChoose: (name: string) => unknown, children?: Content}} props
 */
export function Chooser({ label, action, names, onChoose, children }) {
  const [[text, setText], [problem, setProblem], id] = [useState(""), useState(""), useId()];
  const matches = useMemo(() => search(names.toSorted(byName), text, (name) => [name]), [names, text]);
  /** @param {Event} event */
  const submit = async (event) => {
    event.preventDefault();
    const same = matches.find((name) => name === text) ?? matches.find((name) => folded(name) === folded(text));
    const name = same ?? (matches.length === 1 ? matches[0] : null);
    if (name == null) return setProblem(matches.length ? "Several names match. Choose one." : "No name matches.");
    if ((await onChoose(name)) !== false) setText((now) => (now === text ? "" : now));
  };
  /** @param {Typed} event */
  const type = (event) => {
    setText(event.currentTarget.value);
    setProblem("");
  };
  return html`
    <form class="inline" onSubmit=${submit}>
      <label class="field wide"><span>${label}</span><input list=${id} value=${text} onInput=${type} required autocomplete="off" /></label>
      <datalist id=${id}>${matches.slice(0, 50).map((name) => html`<option value=${name} />`)}</datalist>
      ${children}<button>${action}</button>
      ${problem && html`<span class="problem" role="alert">${problem}</span>`}
    </form>`;
}
