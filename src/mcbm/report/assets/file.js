// The one-file report: the views, on the photos that report/page.py put into the page.

import { render } from "preact";
import { keepPlace } from "report/address.js";
import { App } from "report/app.js";
import { search } from "report/search.js";
import { html } from "report/ui.js";

/** @typedef {Photo & {values?: string, maps: Record<number, Light>}} Stored */
/** `top` and `examples` hold each concept's test and training photos. @type {{run: Run, photos: Stored[], listed: number[], top: number[][], examples: number[][]}} */
const { run, photos, listed, top, examples } = JSON.parse(document.getElementById("data")?.textContent ?? "");
const byId = new Map(photos.map((photo) => [photo.id, photo]));
const numbers = new Map(run.concepts.map(({ name }, k) => [name, k]));

/** @type {Record<string, (photo: Photo) => boolean>} */
const SHOWN = {
  all: () => true,
  mistakes: (photo) => photo.predicted !== photo.label,
  disputed: (photo) => photo.predicted !== photo.blackBox,
  correct: (photo) => photo.predicted === photo.label,
};

/** @param {string} packed */
const unpacked = (packed) => new Float32Array(Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0)).buffer);

/** A class's test photos, by the value of a concept. @param {number} label @param {number} k */
const highestOf = (label, k) =>
  photos
    .flatMap((photo) =>
      photo.label === label && photo.split === "test" && photo.values ? [[photo.id, unpacked(photo.values)[k]]] : [],
    )
    .sort((a, b) => b[1] - a[1])
    .map(([id]) => id);

/** @type {Source} */
const source = {
  complete: false,
  async photos({ ids, concept, split, show = "all", label, predicted, text = "", start = 0, count = 24 }) {
    const k = numbers.get(concept ?? "") ?? -1;
    const ranked = k >= 0 && label != null ? highestOf(label, k) : (split === "test" ? top : examples)[k];
    const kept = (ids ?? ranked ?? listed)
      .flatMap((id) => byId.get(id) ?? [])
      .filter(
        (photo) =>
          SHOWN[show](photo) &&
          photo.label === (label ?? photo.label) &&
          photo.predicted === (predicted ?? photo.predicted),
      );
    const matches = search(kept, text, (photo) => [
      run.classes[photo.label ?? 0],
      photo.name,
      run.classes[photo.predicted ?? 0],
    ]);
    return { total: matches.length, photos: matches.slice(start, start + count) };
  },
  async photo(id) {
    const photo = byId.get(id);
    if (!photo?.values) return photo ? { ...photo, values: null } : null;
    const values = unpacked(photo.values);
    return { ...photo, values: run.concepts.map(({ name }, k) => [name, values[k]]) };
  },
  async maps(ids, { concepts = [], region }) {
    const masks = new Map(region ? run.regions[region - 1].examples : []);
    /** @param {number} id */
    const mapsOf = (id) =>
      region ? [masks.get(id)] : concepts.map((name) => byId.get(id)?.maps[numbers.get(name) ?? -1]);
    return Object.fromEntries(ids.map((id) => [id, mapsOf(id).map((map) => map ?? null)]));
  },
};

render(
  html`<${App} kind="report" run=${run} source=${source} tools=${{}} />`,
  /** @type {Element} */ (document.getElementById("app")),
);
keepPlace();
