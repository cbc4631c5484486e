function ticks(low, high) {
  const rough = (high - low || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((m) => m * unit).find((s) => s >= rough);
  const first = Math.floor(low / step);
  const count = Math.max(1, Math.ceil(high / step) - first);
  return Array.from({ length: count + 1 }, (_, i) => +((first + i) * step).toPrecision(6));
}

// `marks(x, y)` draws with the two scales. `legend` pairs a class name with its label.
function chart({ xs, ys, xLabel, yLabel, legend, marks }) {
  const [width, height, left, bottom] = [440, 270, 48, 42];
  const [across, up] = [xs, ys].map((values) => ticks(Math.min(...values), Math.max(...values)));
  const scale = (t, from, to) => (v) => from + ((v - t[0]) / (t.at(-1) - t[0])) * (to - from);
  const [x, y] = [scale(across, left, width - 16), scale(up, height - bottom, 10)];
  const swatch = (kind) => svg("svg", { width: 26, height: 10 }, svg("path", { d: "M0 5H26", class: `line ${kind}` }));
  return el("figure", {},
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yLabel} against ${xLabel}` },
      up.map((v) => [
        svg("path", { d: `M${left} ${y(v)}H${width - 16}`, class: "grid" }),
        svg("text", { x: left - 6, y: y(v) + 4, "text-anchor": "end" }, v),
      ]),
      across.map((v) => svg("text", { x: x(v), y: height - bottom + 16, "text-anchor": "middle" }, v)),
      svg("text", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, xLabel),
      svg("text", { transform: `translate(11 ${height / 2 - 16}) rotate(-90)`, "text-anchor": "middle" }, yLabel),
      marks(x, y)),
    el("figcaption", {}, legend.map(([kind, label]) => el("span", {}, swatch(kind), label))));
}

const line = (points, x, y, kind) =>
  svg("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" "), class: `line ${kind}` });
const dot = ([a, b], x, y, label) => svg("circle", { cx: x(a), cy: y(b), r: 4, class: "for" }, svg("title", {}, label));

// Flows are {ends: [concept, class], weight}.
function sankey(flows) {
  const [width, gap, edges, letters] = innerWidth < 700 ? [440, 16, [200, 280], [30, 22]] : [860, 16, [290, 610], [40, 36]];
  const unit = (16 * flows.length) / sum(flows.map((flow) => Math.abs(flow.weight)));
  const thickness = (flow) => Math.max(1, Math.abs(flow.weight) * unit);
  const sides = [0, 1].map((side) => {
    const sizes = new Map();
    for (const flow of flows) sizes.set(flow.ends[side], (sizes.get(flow.ends[side]) ?? 0) + thickness(flow));
    return { sizes, tops: new Map(), total: sum([...sizes.values()]) + gap * sizes.size };
  });
  const height = Math.max(...sides.map((side) => side.total)) + gap;
  const nodes = sides.map(({ sizes, tops, total }, side) => {
    let y = (height - total + gap) / 2;
    return [...sizes].map(([name, size]) => {
      const top = y;
      tops.set(name, top);
      y += size + gap;
      const place = { x: edges[side] + (side ? 12 : -12), y: top + size / 2 + 4, "text-anchor": side ? "start" : "end" };
      return [
        svg("rect", { x: edges[side] - 3, y: top, width: 6, height: size, class: "node" }),
        svg("text", place, name.length > letters[side] ? `${name.slice(0, letters[side] - 1)}…` : name, svg("title", {}, name)),
      ];
    });
  });
  const ribbons = flows.map((flow) => {
    const size = thickness(flow);
    const [a, b] = sides.map(({ tops }, side) => {
      const top = tops.get(flow.ends[side]);
      tops.set(flow.ends[side], top + size);
      return top + size / 2;
    });
    const middle = (edges[0] + edges[1]) / 2;
    const d = `M${edges[0]} ${a}C${middle} ${a} ${middle} ${b} ${edges[1]} ${b}`;
    return svg("path", { d, "stroke-width": size, class: `ribbon ${flow.weight > 0 ? "for" : "against"}` },
      svg("title", {}, `${flow.ends.join(" → ")}: ${signed(flow.weight)}`));
  });
  const label = "Weights from concepts to classes";
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, class: "sankey", role: "img", "aria-label": label }, ribbons, nodes);
}
