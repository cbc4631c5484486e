// The scripts share one scope, in the order that page.html lists them.
// Names only ever reach the page as text nodes or attribute values, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const show = (node, ...children) => (node.replaceChildren(), fill(node, {}, children));

const percent = (x) => (x == null ? "n/a" : `${(100 * x).toFixed(1)}%`);
const fixed = (x, digits = 2) => (x == null ? "n/a" : x.toFixed(digits));
const signed = (x, digits = 2) => (x == null ? "n/a" : (x >= 0 ? "+" : "−") + Math.abs(x).toFixed(digits));
const spaced = (name) => name.replaceAll("_", " ");
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const matches = (query, ...texts) =>
  texts.some((text) => spaced(text).toLowerCase().includes(spaced(query).trim().toLowerCase()));

const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), children);
const note = (...text) => el("p", { class: "note" }, text);
const field = (label, control) => el("label", {}, el("span", {}, label), control);
const weakMark = (concept) => (concept.weak || !concept.checked) && el("span", { class: "badge" }, concept.weak ? "weak name" : "not checked");
const tile = (label, value, detail) =>
  el("div", { class: "card tile" }, el("span", {}, label), el("strong", {}, value), note(detail));

function table(header, rows) {
  const head = el("tr", {}, header.map((cell) => el("th", { scope: "col" }, cell)));
  const body = rows.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell))));
  return el("div", { class: "scroll", tabindex: 0 }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

// The whole photo, with the model's crop outlined. A map lies over the crop, and dims the rest.
function photo(number, shade) {
  const [name, src, [left, top, right, bottom]] = data.photos[number];
  const place = `inset: ${[top, 1 - right, 1 - bottom, left].map((side) => `${100 * side}%`).join(" ")}`;
  const cropped = right - left < 1 || bottom - top < 1;
  return el("span", { class: "photo", title: name }, el("img", { src, alt: name }),
    (cropped || shade) && el("span", { class: shade ? "crop mapped" : "crop", style: place }, shade && el("img", { src: shade, alt: "" })));
}

// Draws a long list a page at a time, which keeps thousands of concepts responsive.
function paged(draw, className, size) {
  const list = el("div", { class: className });
  const count = el("p", { class: "note", role: "status" });
  const more = el("button", { type: "button", onclick: () => grow() }, "Show more");
  let items = [];
  function grow() {
    list.append(...items.slice(list.children.length, list.children.length + size).map(draw));
    count.textContent = `${list.children.length} of ${items.length} shown`;
    more.hidden = list.children.length === items.length;
  }
  return {
    node: el("div", {}, list, el("div", { class: "more" }, count, more)),
    set(next) {
      items = next;
      list.replaceChildren();
      grow();
    },
  };
}
