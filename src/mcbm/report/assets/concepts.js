import { link, param } from "report/address.js";
import { byName, fixed, percent, RULES, SPLITS, signed, sum } from "report/format.js";
import { ClassLink, howOftenRight, judge, nameScore, RegionLink, Standing, standing } from "report/names.js";
import { Patches } from "report/patches.js";
import { Gallery } from "report/pictures.js";
import { search } from "report/search.js";
import {
  Badge,
  Card,
  chosen,
  Heading,
  html,
  Missing,
  Note,
  Paged,
  Search,
  Select,
  Slot,
  useAround,
} from "report/ui.js";

const SHOWN = {
  all: "All names",
  weak: "Weak names",
  unchecked: "Names not checked",
  passed: "Better than chance",
  pattern: "Patterns",
};
const USES = { all: "All concepts", used: "In use", edited: "Edited" };
const ORDERS = {
  used: "Most used",
  weakest: "Weakest name",
  strongest: "Strongest name",
  auc: "Lowest AUC",
  name: "Name",
};
/** @type {Record<keyof ORDERS, (concept: Concept) => number>} */
const RANKS = {
  used: (c) => -sum(c.classes.map(([, weight]) => Math.abs(weight))),
  weakest: (c) => c.name_score ?? (c.weak ? -9 : 9),
  strongest: (c) => -(c.name_score ?? -9),
  auc: (c) => c.auc ?? 9,
  name: () => 0,
};

/** @param {{concept: Concept, most: number}} props */
function Users({ concept: { name, classes }, most }) {
  if (!classes.length) return html`<${Note}>No class uses it.<//>`;
  return html`
    <p class="chips">
      ${classes.slice(0, most).map(([label, weight]) => html`<a class="chip ${weight > 0 ? "for" : "against"}" href=${link("class", { name: label })}>${signed(weight)} ${label}</a>`)}
      ${classes.length > most && html`<a href=${link("concept", { name })}>${classes.length - most} more</a>`}
    </p>`;
}

/** @param {{concept: Concept}} props */
const ConceptCard = ({ concept }) => html`
  <article class="card concept">
    <div>
      <h2><a href=${link("concept", { name: concept.name })}>${concept.name}</a> <${Standing} concept=${concept} /> ${concept.edited && html`<${Badge} kind="changed">edited<//>`}</h2>
      <${Note}>${!concept.unnamed && howOftenRight(concept.right_when_cited, "it is")} ${nameScore(concept)}<//>
      <${Users} concept=${concept} most=${4} />
    </div>
    <${Gallery} strip bare size=${5} query=${{ concept: concept.name, split: "test" }} />
  </article>`;

export function Concepts() {
  const { concepts } = useAround().run;
  const [show, use, rank] = [chosen("show", SHOWN), chosen("use", USES), RANKS[chosen("sort", ORDERS)]];
  const kept = concepts
    .filter(
      (c) => (show === "all" || standing(c) === show) && { all: true, used: c.classes.length, edited: c.edited }[use],
    )
    .sort((a, b) => rank(a) - rank(b) || byName(a.name, b.name));
  const matches = search(kept, param("q"), (c) => [c.name, ...c.classes.map(([name]) => name)], Boolean(param("sort")));
  /** @param {Concept[]} page */
  const cards = (page) =>
    html`<div class="stack">${page.map((concept) => html`<${ConceptCard} key=${concept.name} concept=${concept} />`)}</div>`;
  return html`
    <${Heading} title="Concepts">
      Each concept with its highest test photos, with an outline where it is seen. If the pictures do not fit the name, believe the pictures. ${useAround().run.estimated}
      ${" "}A score of zero or more means better than chance, and not that the name is true. ${judge(concepts)}
    <//>
    <div class="toolbar">
      <${Search} label="Find a concept or class" />
      <${Select} label="Names" name="show" options=${SHOWN} />
      <${Select} label="Use" name="use" options=${USES} />
      <${Select} label="Sort by" name="sort" options=${ORDERS} />
    </div>
    <${Paged} items=${matches} size=${10} noun="concept">${cards}<//>`;
}

/** @param {{concept: Concept}} props */
function Evidence({ concept }) {
  const compared = concept.within_class ? "two photos of one class" : "two photos";
  return html`
    ${!concept.unnamed && html`<p class="truth">${howOftenRight(concept.right_when_cited, "it is")}</p>`}
    <p>${nameScore(concept)}</p>
    <${Patches} concept=${concept} />
    ${
      concept.name_score != null &&
      html`
      <${Note}>Each figure says how often the concept and a judge put ${compared} in the same order; chance is 0.5.
        ${" "}A name must beat both a lucky random word and a fixed floor. ${judge([concept])}<//>`
    }
    <ul class="facts">
      <li>${concept.located ? "Its outline is what it reads." : "It reads the whole photo."}
        ${concept.located && concept.region != null && html` It lies in <${RegionLink} id=${concept.region} />.`}</li>
      ${concept.support != null && html`<li>It gives ${percent(concept.support)} of what speaks for the test photos' decisions.</li>`}
      ${concept.class_share != null && html`<li>The class alone explains ${percent(concept.class_share, 0)} of it.</li>`}
      ${concept.auc != null && html`<li>ROC-AUC ${fixed(concept.auc)} against its annotator's labels of test photos.</li>`}
    </ul>`;
}

/** @param {{concept: Concept}} props */
function ConceptPhotos({ concept: { name } }) {
  const { run, source } = useAround();
  if (!source.complete) {
    return html`
      <${Card} title="Its highest test photos"><${Gallery} strip size=${5} query=${{ concept: name, split: "test" }} /><//>
      <${Card} title=${run.regions.length ? "Its highest training photos" : "Training photos of the latents behind it"}>
        <${Gallery} strip size=${5} query=${{ concept: name, split: "train" }} />
      <//>`;
  }
  const orders = { highest: "Highest first", lowest: "Lowest first" };
  const query = { concept: name, split: chosen("split", SPLITS), lowest: chosen("order", orders) === "lowest" };
  return html`
    <${Card} title="Photos">
      <div class="toolbar">
        <${Select} label="Split" name="split" options=${SPLITS} />
        <${Select} label="Order" name="order" options=${orders} />
      </div>
      <${Gallery} size=${18} query=${query} />
    <//>`;
}

export function ConceptView() {
  const concept = useAround().run.concepts.find((other) => other.name === param("name"));
  if (!concept) return html`<${Missing} what="concept “${param("name")}”" />`;
  return html`
    <${Heading} title=${html`${concept.name} <${Standing} concept=${concept} />`} />
    <${Slot} name="concept" concept=${concept} />
    <div class="columns">
      <${Card} title=${concept.unnamed ? "What is it?" : "Is the name true?"}><${Evidence} concept=${concept} /><//>
      <${Card} title="Classes that use it">
        <${Users} concept=${concept} most=${Infinity} />
        ${concept.classes.length > 0 && html`<${Note}>A weight above zero counts for the class, and one below zero against it.<//>`}
        <ul class="facts">${concept.rules.map(([name, rule]) => html`<li>Your rule: it ${RULES[rule]} <${ClassLink} name=${name} />.</li>`)}</ul>
      <//>
    </div>
    <${ConceptPhotos} concept=${concept} />`;
}
