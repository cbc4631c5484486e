// The frame around the views, for the report and the workbench alike.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useAddress } from "report/address.js";
import { Classes, ClassView } from "report/classes.js";
import { Concepts, ConceptView } from "report/concepts.js";
import { DiscoveryView } from "report/discovery.js";
import { PhotoView } from "report/explanation.js";
import { FindingsView } from "report/findings.js";
import { recalled, remember } from "report/memory.js";
import { datasetTitle, Overview } from "report/overview.js";
import { Photos } from "report/photos.js";
import { Regions, RegionView } from "report/regions.js";
import { TargetView } from "report/target.js";
import { Around, html } from "report/ui.js";

/** A view has its own tab, or lies `under` another's. @typedef {{View: Component, tab?: string, under?: string}} Place */

/** @type {Record<string, Place>} */
const PLACES = {
  overview: { View: Overview, tab: "Overview" },
  findings: { View: FindingsView, tab: "Findings" },
  concepts: { View: Concepts, tab: "Concepts" },
  concept: { View: ConceptView, under: "concepts" },
  regions: { View: Regions, tab: "Regions" },
  region: { View: RegionView, under: "regions" },
  classes: { View: Classes, tab: "Classes" },
  class: { View: ClassView, under: "classes" },
  photos: { View: Photos, tab: "Photos" },
  photo: { View: PhotoView, under: "photos" },
  target: { View: TargetView, tab: "Target" },
  discovery: { View: DiscoveryView, tab: "Discovery" },
};

/** @param {Surroundings & {kind: string, places?: Record<string, Place>, above?: Content, below?: Content}} props */
export function App({ run, source, tools, kind, places: more, above, below }) {
  const places = { ...PLACES, ...more };
  const { view: wanted, params } = useAddress();
  const view = Object.hasOwn(places, wanted) ? wanted : "overview";
  const { View, under = view } = places[view];
  // A concept's page stays the same page when the concept is renamed.
  const concept = view === "concept" ? run.concepts.find(({ name }) => name === params.get("name")) : null;
  const subject = concept?.id ?? params.get("name") ?? params.get("id");
  const [place, main, opened] = [`${view} ${subject}`, useRef(/** @type {HTMLElement | null} */ (null)), useRef(false)];
  useLayoutEffect(() => {
    document.title = [params.get("name") ?? places[under].tab, datasetTitle(run), `mcbm ${kind}`].join(" · ");
  });
  useLayoutEffect(() => {
    if (opened.current) {
      scrollTo(0, 0);
      if (!main.current?.contains(document.activeElement)) main.current?.focus({ preventScroll: true });
    }
    opened.current = true;
  }, [place]);
  const [plain, setPlain] = useState(recalled("plain", false));
  useLayoutEffect(() => remember("plain", plain), [plain]);
  const tabs = Object.entries(places).filter(([name, { tab }]) => tab && (name !== "regions" || run.regions.length));
  return html`
    <${Around.Provider} value=${{ run, source, tools }}>
      <header>
        <a class="brand" href="#overview"><strong>mcbm ${kind}</strong><span>${datasetTitle(run)}</span></a>
        <nav aria-label="Views">${tabs.map(([name, { tab }]) => html`<a href="#${name}" aria-current=${name === under ? "page" : null}>${tab}</a>`)}</nav>
        <label class="switch"><input type="checkbox" checked=${!plain} onChange=${() => setPlain(!plain)} /> Outlines</label>
      </header>
      ${above}
      <main ref=${main} tabindex="-1" class="stack ${plain ? "plain" : ""}" data-view=${view}><${View} key=${place} /></main>
      ${below}
    <//>`;
}
