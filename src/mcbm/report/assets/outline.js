// A map over a photo: an outline, which shows on any colour, and a little shade around it.

import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { html } from "report/ui.js";

const LEVEL = 5.9; // of 15

/** Fill gaps one cell wide. Lines around every speck would hide the photo. @param {number[][]} cells */
function closed(cells) {
  /** @param {number[][]} grid @param {typeof Math.max} pick @param {number} step */
  const spread = (grid, pick, step) =>
    grid.map((row, y) =>
      row.map((level, x) => pick(...[0, 1, 2, 3].map((i) => grid[y + step * (i >> 1)]?.[x + step * (i & 1)] ?? level))),
    );
  const filled = spread(spread(cells, Math.max, 1), Math.min, -1);
  const inner = (/** @type {number} */ y, /** @type {number} */ x) => y > 0 && x > 0;
  return cells.map((row, y) => row.map((level, x) => (inner(y, x) ? filled[y][x] : level)));
}

/** Marching squares, on the cells' centres. Zeros around the map close every line. @param {number[][]} cells */
function contour(cells) {
  const [height, width] = [cells.length, cells[0].length];
  const clamp = (/** @type {number} */ at, /** @type {number} */ size) => Math.min(Math.max(at + 0.5, 0), size);
  let path = "";
  for (let y = -1; y < height; y++) {
    for (let x = -1; x < width; x++) {
      const corners = [0, 1, 1, 0].map((right, i) => [x + right, y + (i >> 1), cells[y + (i >> 1)]?.[x + right] ?? 0]);
      const crossings = corners.flatMap(([x0, y0, a], i) => {
        const [x1, y1, b] = corners[(i + 1) % 4];
        const share = (LEVEL - a) / (b - a);
        return a < LEVEL === b < LEVEL
          ? []
          : `${clamp(x0 + share * (x1 - x0), width)} ${clamp(y0 + share * (y1 - y0), height)}`;
      });
      path += crossings.map((point, i) => `${i % 2 ? "L" : "M"}${point}`).join("");
    }
  }
  return path;
}

/** A tint would hide the colours that names speak of. @param {{map: Light}} props */
export function Outline({ map }) {
  const canvas = useRef(/** @type {HTMLCanvasElement | null} */ (null));
  const cells = useMemo(() => map.split("/").map((row) => [...row].map((digit) => Number.parseInt(digit, 16))), [map]);
  const [path, height, width] = [useMemo(() => contour(closed(cells)), [cells]), cells.length, cells[0].length];
  useLayoutEffect(() => {
    const pixels = new ImageData(width, height);
    cells.flat().forEach((level, i) => {
      pixels.data[4 * i + 3] = 255 * 0.3 * (1 - Math.min(1, level / LEVEL));
    });
    canvas.current?.getContext("2d")?.putImageData(pixels, 0, 0);
  }, [cells]);
  return html`
    <canvas ref=${canvas} width=${width} height=${height} />
    <svg class="outline" viewBox="0 0 ${width} ${height}" preserveAspectRatio="none" aria-hidden="true"><path d=${path} /><path d=${path} /></svg>`;
}
