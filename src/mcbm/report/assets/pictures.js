// Photos with their maps, alone and in galleries.

import { useRef, useState } from "preact/hooks";
import { link } from "report/address.js";
import { percent } from "report/format.js";
import { recalled, remember } from "report/memory.js";
import { ClassLink } from "report/names.js";
import { Outline } from "report/outline.js";
import { Badge, html, Loading, Pager, pageStart, Slot, useAround, useLoad } from "report/ui.js";

/** The concept values that the reader has changed, by photo, as the address holds them. @type {Map<number, string[]>} */
export const changesByPhoto = new Map();
/** The gallery from which a photo was last opened, and the places in it of the photos seen so far. */
export const lastGallery = {
  step: "",
  query: recalled("gallery", /** @type {Query} */ ({})),
  places: new Map(recalled("places", /** @type {[number, number][]} */ ([]))),
};
addEventListener("pagehide", () => {
  remember("gallery", lastGallery.query);
  remember("places", [...lastGallery.places]);
});

/** @param {number} id @param {Params} params */
export const photoLink = (id, params = {}) => link("photo", { id, ...params, set: changesByPhoto.get(id) });

/** The model's centre crop of a photo of this shape, as `Preprocess.box` gives it. @param {Run["crop"]} crop @param {number} ratio @returns {Box} */
function cropBox({ size: [width, height], squeezed }, ratio) {
  const shape = squeezed ? 1 : ratio;
  const [x, y] = [(1 - width / Math.max(shape, 1)) / 2, (1 - height * Math.min(shape, 1)) / 2];
  return [x, y, 1 - x, 1 - y];
}

/** @param {Box} box */
const inset = ([left, top, right, bottom]) => ({
  inset: [top, 1 - right, 1 - bottom, left].map((side) => `${100 * side}%`).join(" "),
});

/**
 * A whole photo. A map lies over the model's crop; a box marks a place.
 * @param {{photo: Pick<Photo, "name" | "picture" | "large" | "cropped">, map?: Light | null, box?: Box, large?: boolean}} props
 */
export function Picture({ photo, map, box, large }) {
  const { crop } = useAround().run;
  const source = large ? (photo.large ?? photo.picture) : photo.picture;
  const [seen, setSeen] = useState({ source: "", ratio: 1 });
  const ratio = seen.source === source ? seen.ratio : undefined;
  if (!source || ratio === 0) return html`<span class="picture gone">This photo has moved</span>`;
  /** @param {{currentTarget: HTMLImageElement}} event */
  const loaded = ({ currentTarget: image }) => setSeen({ source, ratio: image.naturalWidth / image.naturalHeight });
  const shape = ratio ?? 1;
  const size = large ? {} : { width: `${100 * Math.min(1, shape)}%`, height: `${100 / Math.max(1, shape)}%` };
  const seenBox = photo.cropped ? /** @type {Box} */ ([0, 0, 1, 1]) : cropBox(crop, shape);
  return html`
    <span class="picture ${large ? "large" : ""}" style=${{ "--ratio": shape }}>
      <span class="frame" style=${size}>
        <img src=${source} alt=${photo.name} draggable=${false} onLoad=${loaded} onError=${() => setSeen({ source, ratio: 0 })} />
        ${ratio && (map || large) && html`<span class="crop ${map ? "mapped" : ""}" style=${inset(seenBox)}>${map && html`<${Outline} map=${map} />`}</span>`}
        ${ratio && box && html`<span class="box" style=${inset(box)} />`}
      </span>
    </span>`;
}

/** The photo's class, and the model's if that differs. @param {{photo: Photo}} props */
function Caption({ photo }) {
  const { id, label, predicted, probability, excluded, unfamiliar } = photo;
  const { classes } = useAround().run;
  const wrong = predicted != null && predicted !== label;
  return html`
    ${label != null && html`<${ClassLink} name=${classes[label]} />`}
    ${wrong && html`<span class="wrong">✗ taken for <${ClassLink} name=${classes[predicted]} /> (${percent(probability, 0)})</span>`}
    ${unfamiliar && html`<${Badge} kind="weak">unfamiliar<//>`}
    ${excluded && html`<${Badge}>excluded<//><${Slot} name="excluded" photo=${photo} />`}
    ${changesByPhoto.get(id)?.length ? html`<${Badge} kind="changed">values changed<//>` : null}`;
}

/**
 * With a text `instead` of its photo, a tile only keeps its room.
 * @param {{photo: Photo, map?: Light | null, box?: Box, params?: Params, bare?: boolean, instead?: string, children?: Content}} props
 */
export const Tile = ({ photo, map, box, params, bare, instead, children }) => html`
  <figure class="tile ${instead ? "settled" : ""}" data-id=${photo.id}>
    <a href=${photoLink(photo.id, params)} title=${photo.name}>${instead ? html`<span class="picture gone">${instead}</span>` : html`<${Picture} photo=${photo} map=${map} box=${box} />`}</a>
    ${!bare && html`<figcaption>${children ?? html`<${Caption} photo=${photo} />`}</figcaption>`}
  </figure>`;

/** Arrow keys move the focus among the `cells` of a grid. @param {string} cells @returns {(event: KeyboardEvent & {currentTarget: HTMLElement}) => void} */
export const arrowKeys = (cells) => (event) => {
  const all = /** @type {HTMLElement[]} */ ([...event.currentTarget.querySelectorAll(cells)]);
  const at = all.indexOf(/** @type {HTMLElement} */ (event.target));
  const top = (/** @type {HTMLElement} */ cell) => cell.getBoundingClientRect().top;
  const columns = all.filter((cell) => Math.abs(top(cell) - top(all[0])) < 4).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (at < 0 || !step || event.altKey || !all[at + step]) return;
  event.preventDefault();
  all[at + step].focus();
};

/**
 * Photos by a query, with the map of the concept or region that it names. A `strip` is one row, with no pages.
 * @param {{query: Query, size?: number, name?: string, strip?: boolean, bare?: boolean, maps?: Map<number, Light>, boxes?: Map<number, Box>, params?: Params}} props
 */
export function Gallery({ query, size = 24, name = "page", strip, bare, maps, boxes, params }) {
  const { source } = useAround();
  const whole = { ...query, start: strip ? 0 : pageStart(size, name), count: size };
  const { value: page, error } = useLoad(() => source.photos(whole), whole);
  const ids = page?.photos.map((photo) => photo.id) ?? [];
  const subject = query.concept ? { concepts: [query.concept] } : { region: query.region };
  const lit = ids.length > 0 && (query.concept || query.region);
  const loaded = useLoad(async () => (lit ? source.maps(ids, subject) : null), [ids, subject, lit]).value;
  const last = useRef(0); // Keeps the pager, and the keyboard's focus on it, while a page loads.
  last.current = page?.total ?? last.current;
  if (error) return html`<${Loading} error=${error} />`;
  const place = { concept: query.concept, region: query.region, ...params };
  const tiles = page?.photos.map(
    (photo) => html`
    <${Tile} key=${photo.id} photo=${photo} map=${maps?.get(photo.id) ?? loaded?.[photo.id]?.[0]} box=${boxes?.get(photo.id)} params=${place} bare=${bare} />`,
  );
  const waiting = Array.from(
    { length: Math.min(size, last.current || size) },
    () => html`<span class="picture loading" />`,
  );
  return html`
    <div class="paged">
      <div class=${strip ? "strip" : "gallery"} style=${{ "--count": size }} onKeyDown=${arrowKeys(".tile > a")} onClick=${() => Object.assign(lastGallery, { query, places: new Map(ids.map((id, i) => [id, whole.start + i])) })}>
        ${tiles ?? waiting}
      </div>
      ${strip ? page?.total === 0 && html`<p class="note">No photos to show.</p>` : html`<${Pager} total=${last.current} size=${size} name=${name} noun="photo" />`}
    </div>`;
}
