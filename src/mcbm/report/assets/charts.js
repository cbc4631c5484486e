import { signed, sum } from "report/format.js";
import { ClassLink, ConceptLink } from "report/names.js";
import { html } from "report/ui.js";

/** @typedef {(value: number) => number} Scale */

const LETTERS = 22; // on a line of a Sankey label, at a phone's width

/** @param {number[]} values */
function ticks(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const rough = (high - low || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5].map((m) => m * unit).find((s) => s >= rough) ?? 10 * unit;
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  return Array.from({ length: count + 1 }, (_, i) => +((first + i) * step).toPrecision(6));
}

/** @param {number[]} marks @param {number} from @param {number} to @returns {Scale} */
const scale = (marks, from, to) => (value) =>
  from + ((value - marks[0]) / (marks[marks.length - 1] - marks[0])) * (to - from);

/**
 * `children` draws with the two scales. `legend` pairs a CSS class with its label.
 * @param {{xs: number[], ys: number[], xLabel: string, yLabel: string, legend: string[][], children: (x: Scale, y: Scale) => Content}} props
 */
export function Chart({ xs, ys, xLabel, yLabel, legend, children }) {
  const [width, height, left, bottom] = [440, 270, 48, 42];
  const [across, up] = [ticks(xs), ticks(ys)];
  const [x, y] = [scale(across, left, width - 16), scale(up, height - bottom, 10)];
  return html`
    <figure class="chart">
      <svg viewBox="0 0 ${width} ${height}" role="img" aria-label="${yLabel} against ${xLabel}">
        ${up.map((v) => html`<path d="M${left} ${y(v)}H${width - 16}" class="grid" /><text x=${left - 6} y=${y(v) + 4} text-anchor="end">${v}</text>`)}
        ${across.map((v) => html`<text x=${x(v)} y=${height - bottom + 16} text-anchor="middle">${v}</text>`)}
        <text x=${(left + width) / 2} y=${height - 4} text-anchor="middle">${xLabel}</text>
        <text transform="translate(11 ${height / 2 - 16}) rotate(-90)" text-anchor="middle">${yLabel}</text>
        ${children(x, y)}
      </svg>
      <figcaption>${legend.map(([kind, label]) => html`<span><svg width="26" height="10"><path d="M0 5H26" class="line ${kind}" /></svg> ${label}</span>`)}</figcaption>
    </figure>`;
}

/** @param {number[][]} points @param {Scale} x @param {Scale} y @param {string} kind */
export const line = (points, x, y, kind) =>
  html`<polyline points=${points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ")} class="line ${kind}" />`;

/** @param {number[]} point @param {Scale} x @param {Scale} y @param {string} label */
export const dot = ([a, b], x, y, label) =>
  html`<circle cx=${x(a)} cy=${y(b)} r="4" class="for"><title>${label}</title></circle>`;

/** A bar to either side of zero. @param {{share: number, largest: number}} props */
export function Bar({ share, largest }) {
  const width = (50 * Math.abs(share)) / (largest || 1);
  const place = { width: `${width}%`, left: `${share < 0 ? 50 - width : 50}%` };
  return html`<span class="bar"><span class="track"><span class=${share < 0 ? "against" : "for"} style=${place} /></span><output>${signed(share)}</output></span>`;
}

/** The labels are HTML, so that they are links and wrap. @param {{flows: {ends: [string, string], weight: number}[]}} props */
export function Sankey({ flows }) {
  const unit = (14 * flows.length) / sum(flows.map((flow) => Math.abs(flow.weight)));
  const thickness = (/** @type {{weight: number}} */ flow) => Math.max(1, Math.abs(flow.weight) * unit);
  const sides = [0, 1].map((side) =>
    [...new Set(flows.map((flow) => flow.ends[side]))].map((name) => {
      const size = sum(flows.filter((flow) => flow.ends[side] === name).map(thickness));
      return { name, size, room: Math.max(size + 8, side ? 72 : 22 + 16 * Math.ceil(name.length / LETTERS)) };
    }),
  );
  const totals = sides.map((nodes) => sum(nodes.map((node) => node.room)));
  const height = Math.max(...totals);
  const tops = sides.map((nodes, side) => {
    let y = (height - totals[side]) / 2;
    return new Map(
      nodes.map(({ name, size, room }) => {
        y += room;
        return [name, y - (room + size) / 2];
      }),
    );
  });
  const ribbons = flows.map((flow) => {
    const size = thickness(flow);
    const [a, b] = tops.map((sideTops, side) => {
      const top = sideTops.get(flow.ends[side]) ?? 0;
      sideTops.set(flow.ends[side], top + size);
      return top;
    });
    const outline = `M0 ${a}C50 ${a} 50 ${b} 100 ${b}v${size}C50 ${b + size} 50 ${a + size} 0 ${a + size}z`;
    return html`<path d=${outline} class="ribbon ${flow.weight > 0 ? "for" : "against"}"><title>${flow.ends.join(" → ")}: ${signed(flow.weight)}</title></path>`;
  });
  const labels = [ConceptLink, ClassLink].map(
    (Link, side) => html`
    <div class="ends">${sides[side].map(({ name, room }) => html`<div style=${{ height: `${room}px` }}><span><${Link} name=${name} /></span></div>`)}</div>`,
  );
  return html`
    <div class="sankey">
      ${labels[0]}
      <svg viewBox="0 0 100 ${height}" preserveAspectRatio="none" height=${height} role="img" aria-label="Weights from concepts to classes">${ribbons}</svg>
      ${labels[1]}
    </div>`;
}
