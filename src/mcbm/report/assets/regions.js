import { useState } from "preact/hooks";
import { link, param } from "report/address.js";
import { sum } from "report/format.js";
import { ConceptLink, regionTitle } from "report/names.js";
import { Gallery } from "report/pictures.js";
import { Card, Heading, html, joined, Missing, Note, Paged, Slot, useAround } from "report/ui.js";

/** @param {{region: Region}} props */
const Examples = ({ region: { id, examples } }) =>
  html`<${Gallery} strip bare size=${5} query=${{ ids: examples.map(([photo]) => photo) }} maps=${new Map(examples)} params=${{ region: id }} />`;

/** @param {{region: Region, most: number}} props */
function Readers({ region: { id, concepts }, most }) {
  if (!concepts.length) return html`<${Note}>No concept reads it.<//>`;
  const names = concepts.slice(0, most).map((name) => html`<${ConceptLink} name=${name} marked=${false} />`);
  return html`<${Note}>Read by ${joined(names, "; ")}${concepts.length > most && html` and <a href=${link("region", { id })}>${concepts.length - most} more</a>`}<//>`;
}

/** Regions of one name as one, with the concepts and some photos of each. @param {Region[]} regions @param {Region} region @returns {Region} */
function whole(regions, region) {
  const parts = [region, ...region.joined.map((id) => regions[id - 1])];
  const examples = parts.flatMap((part) => part.examples.map((example, rank) => ({ example, rank })));
  return {
    ...region,
    concepts: parts.flatMap((part) => part.concepts),
    examples: [...new Map(examples.sort((a, b) => a.rank - b.rank).map(({ example }) => example))],
  };
}

export function Regions() {
  const [{ run, source }, all] = [useAround(), param("show") === "all"];
  const { regions } = run;
  // The order is that of the visit's start, and a region that is joined meanwhile keeps its card.
  const [order] = useState(() => {
    const use = (/** @type {Region} */ region) => region.use + sum(region.joined.map((id) => regions[id - 1].use));
    const first = regions.filter(({ id, joined: others }) => others.every((other) => other > id));
    return first.toSorted((a, b) => use(b) - use(a)).map(({ id }) => id);
  });
  const apart = regions.filter(({ id, joined: others }) => ![id, ...others].some((member) => order.includes(member)));
  const every = [...order.flatMap((id) => regions[id - 1] ?? []), ...apart].map((region) => whole(regions, region));
  const shown = every.filter((region) => all || region.concepts.length || region.name);
  /** @param {Region[]} page */
  const cards = (page) => html`
    <div class="stack">${page.map(
      (region) => html`
      <article class="card region" key=${region.id}>
        <div>
          <h2><a href=${link("region", { id: region.id })}>${regionTitle(region)}</a></h2>
          <${Slot} name="region" region=${region} /><${Readers} region=${region} most=${3} />
        </div>
        <${Examples} region=${region} />
      </article>`,
    )}
    </div>`;
  return html`
    <${Heading} title="Regions">A region is a kind of place that the backbone finds in many photos. These are the ones that concepts read, the most used first. Regions of one name count as one.<//>
    <${Slot} name="regions"><${Note}>To name one, open <code>mcbm workbench RUN</code>.<//><//>
    <${Paged} items=${shown} size=${12} noun="region">${cards}<//>
    ${source.complete && shown.length < every.length && html`<p><a href=${link("regions", { show: "all" })}>Also show those that no concept reads</a></p>`}`;
}

export function RegionView() {
  const { run, source } = useAround();
  const part = run.regions.find(({ id }) => String(id) === param("id"));
  if (!part) return html`<${Missing} what="region ${param("id")}" />`;
  const region = whole(run.regions, part);
  return html`
    <${Heading} title=${regionTitle(region)} />
    <${Card} title="Typical photos"><${Examples} region=${region} /><${Slot} name="region" region=${region} /><${Readers} region=${region} most=${Infinity} /><//>
    ${source.complete && html`<${Card} title="All photos in which it is in sight"><${Gallery} bare query=${{ region: region.id }} /><//>`}`;
}
