import { useMemo } from "preact/hooks";
import { address, here, link, param } from "report/address.js";
import { Bar, Sankey } from "report/charts.js";
import { byName, counted, fixed, percent, signed, sum } from "report/format.js";
import { breakable, ClassLink, ConceptLink } from "report/names.js";
import { Gallery } from "report/pictures.js";
import { search } from "report/search.js";
import {
  Card,
  Chooser,
  chosen,
  Heading,
  html,
  joined,
  Missing,
  Note,
  Paged,
  Search,
  Select,
  Table,
  useAround,
} from "report/ui.js";

const TRAITS = 6;
const ORDERS = { worst: "Least accurate", name: "Name", photos: "Most test photos" };

/** For each class, how its test photos fared. `rivals` are the classes that they were taken for. */
function useResults() {
  const { classes, confusions } = useAround().run;
  return useMemo(() => {
    const results = classes.map((name, c) => ({
      name,
      c,
      photos: 0,
      right: 0,
      rivals: /** @type {number[][]} */ ([]),
    }));
    for (const [truth, label, count] of confusions) {
      results[truth].photos += count;
      if (truth === label) results[truth].right = count;
      else results[truth].rivals.push([label, count]);
    }
    return results;
  }, [classes, confusions]);
}

/** A class's concepts and their weights, heaviest first. @param {Run} run @param {number} c */
const weightsOf = (run, c) =>
  run.head.weights[c]
    .map(([k, weight]) => ({ name: run.concepts[k].name, weight }))
    .sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));

export function Classes() {
  const [{ run }, results, order] = [useAround(), useResults(), chosen("sort", ORDERS)];
  /** @param {typeof results[0]} result */
  const rank = (result) =>
    ({ worst: result.photos ? result.right / result.photos : 2, name: 0, photos: -result.photos })[order];
  const sorted = results.toSorted((a, b) => rank(a) - rank(b) || byName(a.name, b.name));
  /** @param {typeof results[0]} result */
  const row = ({ name, c, photos, right, rivals: [rival] }) => [
    html`<${ClassLink} name=${name} />`,
    photos ? `${percent(right / photos, 0)} of ${photos}` : "No test photos",
    weightsOf(run, c)
      .filter(({ weight }) => weight > 0 || c === run.head.normal)
      .slice(0, 2)
      .map((concept) => html`<div>${c === run.head.normal && "no "}<${ConceptLink} name=${concept.name} /></div>`),
    rival &&
      html`<a href=${link("class", { name, with: run.classes[rival[0]] })}>${run.classes[rival[0]]}</a> (${rival[1]})`,
  ];
  /** @param {typeof results} page */
  const table = (page) =>
    html`<${Card}><${Table} header=${["Class", "Right", "Rests most on", "Most often taken for"]} rows=${page.map(row)} /><//>`;
  return html`
    <${Heading} title="Classes">How each class does on the test photos, and what its score rests on.<//>
    <div class="toolbar"><${Search} label="Find a class" /><${Select} label="Sort by" name="sort" options=${ORDERS} /></div>
    <${Paged} items=${search(sorted, param("q"), ({ name }) => [name], Boolean(param("sort")))} size=${25} noun="class" plural="classes">${table}<//>`;
}

/** @param {{shown: number[]}} props */
function Weights({ shown }) {
  const { run } = useAround();
  const all = shown.flatMap((c) =>
    weightsOf(run, c).map(({ name, weight }) => ({ ends: [name, run.classes[c]], weight })),
  );
  const floor = Math.min(0.1, Math.max(0, ...all.map((flow) => Math.abs(flow.weight))) / 10);
  const flows = all.filter((flow) => Math.abs(flow.weight) > floor);
  if (!flows.length) return html`<p>No concept speaks for or against it.</p>`;
  return html`
    <${Sankey} flows=${flows} />
    <p class="legend"><span class="passed">counts for</span><span class="weak">counts against</span></p>
    <${Note}>Width is weight. Weights under ${fixed(floor)} are left out.<//>`;
}

/** What speaks for a class, on its own photos, and what against it. @param {{c: number}} props */
function FieldGuide({ c }) {
  const { run } = useAround();
  const weights = weightsOf(run, c);
  const speaking = weights.filter(({ weight }) => weight > 0);
  /** @param {typeof weights} some */
  const listed = (some) =>
    joined(
      some.map(({ name, weight }) => html`<${ConceptLink} name=${name} /> (${signed(weight)})`),
      "; ",
    );
  if (c === run.head.normal)
    return html`<${Card} title="How the model knows it" kind="guide"><p>It means that nothing was found. The model looks for ${listed(weights)}.</p><//>`;
  return html`
    <${Card} title="How the model knows it" kind="guide">
      <div class="traits">${speaking.slice(0, TRAITS).map(
        ({ name, weight }) => html`
        <div class="trait" key=${name}>
          <p><${ConceptLink} name=${name} /> <span class="chip for">${signed(weight)}</span></p>
          <${Gallery} strip bare size=${3} query=${{ concept: name, label: c, split: "test" }} />
        </div>`,
      )}</div>
      ${speaking.length > TRAITS && html`<p>Also by ${listed(speaking.slice(TRAITS))}.</p>`}
      ${speaking.length < weights.length && html`<p>Against it: ${listed(weights.filter(({ weight }) => weight < 0))}.</p>`}
      <${Note}>${speaking.length ? "Each concept has its weight, and the photos of this class that show it most." : "No concept speaks for it."}<//>
    <//>`;
}

/** @param {{c: number}} props */
function Confusions({ c }) {
  const { classes, confusions } = useAround().run;
  const mistakes = confusions.filter(([truth, label]) => truth !== label && (truth === c || label === c));
  const rows = mistakes
    .slice(0, 10)
    .map(([truth, label, count]) => [
      html`<${ClassLink} name=${classes[truth]} />`,
      html`<${ClassLink} name=${classes[label]} />`,
      html`<a href=${link("photos", { label: classes[truth], predicted: classes[label] })}>${counted(count, "photo")}</a>`,
    ]);
  if (!mistakes.length) return html`<p>It is confused with no other class.</p>`;
  return html`
    <${Table} header=${["True class", "Taken for", "See"]} rows=${rows} stacked />
    ${mistakes.length > 10 && html`<${Note}>${counted(sum(mistakes.slice(10).map(([, , count]) => count)), "more photo")} in rarer confusions.<//>`}`;
}

/** @param {{name: string}} props */
function BlackBox({ name }) {
  const all = useAround().run.metrics.black_box_relies_on;
  if (!Object.hasOwn(all, name)) return null;
  const { concepts, weights, unexplained } = all[name];
  const largest = Math.max(...weights.map(Math.abs));
  return html`
    <${Card} title="What the black box relies on" kind="relies">
      <p>The original classifier's score for this class follows these concepts. Together they account for ${percent(Math.max(0, 1 - unexplained), 0)} of how it varies.${unexplained > 0.5 && " So it relies mostly on something else."}</p>
      <div class="traits">${concepts.map(
        (concept, i) => html`
        <div class="trait" key=${concept}>
          <p><${ConceptLink} name=${concept} /> ${weights[i] > 0 ? "raises" : "lowers"} it</p>
          <p><${Bar} share=${weights[i]} largest=${largest} /></p>
          <${Gallery} strip bare size=${3} query=${{ concept, split: "test" }} />
        </div>`,
      )}</div>
    <//>`;
}

export function ClassView() {
  const [{ run, source }, results, name] = [useAround(), useResults(), param("name")];
  const c = run.classes.indexOf(name);
  if (c < 0) return html`<${Missing} what="class “${name}”" />`;
  const others = [...new Set(address().params.getAll("with"))].filter(
    (other) => other !== name && run.classes.includes(other),
  );
  const { photos, right } = results[c];
  return html`
    <${Heading} title=${breakable(name)}>${photos ? `${right} of its ${counted(photos, "test photo")} get the right class (${percent(right / photos, 0)}).` : "It has no test photos."}<//>
    <${FieldGuide} c=${c} />
    <div class="columns wide-first">
      <${Card} title=${others.length ? "What these classes rest on" : "What it rests on"}>
        <${Weights} shown=${[c, ...others.map((other) => run.classes.indexOf(other))]} />
        <${Chooser} label="Compare with another class" action="Compare" names=${run.classes.filter((listed) => listed !== name && !others.includes(listed))}
          onChoose=${(/** @type {string} */ other) => location.assign(here({ with: [...others, other] }))} />
        <p class="chips">${others.map(
          (other) => html`
          <a class="chip" href=${here({ with: others.filter((listed) => listed !== other) })} aria-label="Stop comparing with ${other}">${other} ×</a>`,
        )}</p>
      <//>
      <${Card} title="Confusions"><${Confusions} c=${c} /><//>
    </div>
    <${BlackBox} name=${name} />
    <${Card} title="Its test photos, mistakes first">
      <${Gallery} size=${12} query=${{ label: c, split: "test" }} />
      ${source.complete && html`<p><a href=${link("photos", { label: name, split: "train" })}>Its training photos</a></p>`}
    <//>`;
}
