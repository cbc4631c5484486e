import { link, param } from "report/address.js";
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

export function Regions() {
  const { regions } = useAround().run;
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
    <${Heading} title="Regions">A region is a kind of place that the backbone finds in many photos. The concepts that read it take its name.<//>
    <${Slot} name="regions"><${Note}>To name one, open <code>mcbm workbench RUN</code>.<//><//>
    <${Paged} items=${regions.toSorted((a, b) => b.concepts.length - a.concepts.length)} size=${12} noun="region">${cards}<//>`;
}

export function RegionView() {
  const { run, source } = useAround();
  const region = run.regions.find(({ id }) => String(id) === param("id"));
  if (!region) return html`<${Missing} what="region ${param("id")}" />`;
  return html`
    <${Heading} title=${regionTitle(region)} />
    <${Card} title="Typical photos"><${Examples} region=${region} /><${Slot} name="region" region=${region} /><${Readers} region=${region} most=${Infinity} /><//>
    ${source.complete && html`<${Card} title="All photos in which it is in sight"><${Gallery} bare query=${{ region: region.id }} /><//>`}`;
}
