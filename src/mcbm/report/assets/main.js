const views = new Map(Object.entries({ overview, concepts, regions, classes, predictions, discovery }));
const built = new Map(); // A view is built when first opened, and keeps its state.

function route() {
  const name = views.has(location.hash.slice(1)) ? location.hash.slice(1) : "overview";
  if (!built.has(name)) built.set(name, el("div", { class: "stack" }, views.get(name)()));
  show(document.querySelector("main"), built.get(name));
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
}
addEventListener("hashchange", route);
route();
