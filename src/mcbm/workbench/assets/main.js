// The workbench: the report's views on the server's photos, with tools and more views.

import { render } from "preact";
import { useLayoutEffect } from "preact/hooks";
import { address, here, keepPlace, link, param, replace, useAddress } from "report/address.js";
import { App } from "report/app.js";
import { html, Loading } from "report/ui.js";
import { Activity, Obstacles } from "workbench/activity.js";
import { History } from "workbench/history.js";
import { Live, usePolling } from "workbench/live.js";
import { Review } from "workbench/review.js";
import { source } from "workbench/server.js";
import { Share } from "workbench/share.js";
import { Teach } from "workbench/teach.js";
import { tools } from "workbench/tools.js";
import { acceptDrops, NewPhoto } from "workbench/upload.js";

const PLACES = {
  review: { View: Review, tab: "Review" },
  teach: { View: Teach, tab: "Teach" },
  history: { View: History, tab: "History" },
  share: { View: Share, tab: "Share" },
  new: { View: NewPhoto, under: "photos" },
};

/** The id of every concept that the page has seen, by each name that it has had. @type {Map<string, string>} */
const ids = new Map();

/** Where to go instead, if the address names no place, or a concept that an edit has taken away. @param {Run} run @param {Status} status */
function detour(run, status) {
  const has = (/** @type {string} */ name) => run.concepts.some((concept) => concept.name === name);
  if (!address().view) return status.moved ? "#overview" : "#review";
  if (address().view !== "concept" || has(param("name"))) return null;
  const renamed = run.concepts.find(({ id }) => id === ids.get(param("name")));
  if (renamed) return here({ name: renamed.name });
  const order = status.jobs.findLast((job) => !job.result?.error && job.order.names.includes(param("name")))?.order;
  const name = order && [order.new, ...order.names].find(has);
  return name ? link("concept", { name }) : (order || ids.has(param("name"))) && "#concepts";
}

/** @param {Run} run @param {Status} status */
function follow(run, status) {
  for (const { name, id } of run.concepts) ids.set(name, id);
  const target = detour(run, status);
  if (target) replace(target);
}

function Workbench() {
  const now = usePolling(follow);
  const { run, status } = now;
  useAddress();
  useLayoutEffect(() => void (run && status && follow(run, status)), [location.hash]);
  if (!run) return html`<main><${Loading} error=${now.offline} /></main>`;
  return html`
    <${Live.Provider} value=${now}>
      <${App} kind="workbench" run=${run} source=${source} tools=${tools} places=${PLACES} above=${html`<${Obstacles} />`} below=${html`<${Activity} />`} />
    <//>`;
}

render(html`<${Workbench} />`, /** @type {Element} */ (document.getElementById("app")));
keepPlace();
acceptDrops();
