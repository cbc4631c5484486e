function conceptCard(concept) {
  const figures = [
    concept.name_score != null &&
      `Name score ${signed(concept.name_score)} (${concept.by_people
        ? `${fixed(concept.name_auc)} against people's labels`
        : `name ${fixed(concept.name_auc)}, random word ${fixed(concept.random_word_auc)}`})`,
    concept.weak && concept.name_score == null && "No true name was found",
    concept.region != null && `Reads ${concept.region_name ?? `region ${concept.region}`}`,
    concept.class_share != null && `The class alone explains ${Math.round(100 * concept.class_share)}% of it`,
    concept.auc != null && `Held-out AUC ${fixed(concept.auc)}`,
    ...Object.entries(concept.rules).map(([name, rule]) => `Rule for ${name}: ${rule}`),
    concept.edited && "Edited",
  ];
  const strip = (caption, photos) => photos.length > 0 && el("figure", {}, el("div", { class: "strip" }, photos), el("figcaption", {}, caption));
  const chip = ([name, weight]) => el("span", { class: `chip ${weight > 0 ? "for" : "against"}` }, `${signed(weight)} ${name}`);
  const hidden = concept.classes.length - 8;
  return el("article", { class: "card concept" },
    el("h2", {}, concept.name, weakMark(concept)),
    note(figures.filter(Boolean).join(" · ")),
    el("div", { class: "columns" },
      strip("Test photos that the concept scores highest", concept.top.map((number) => photo(number))),
      strip(data.grounded ? "Training photos that it scores highest, lit where the score comes from" : "Training photos of the latents behind it, lit where they look", concept.exemplars.map((pair) => photo(...pair)))),
    el("p", {}, concept.classes.length ? concept.classes.slice(0, 8).map(chip) : "No class uses it.", hidden > 0 && `and ${hidden} more`));
}

function concepts() {
  const orders = {
    "Most used": (c) => -sum(c.classes.map(([, weight]) => Math.abs(weight))),
    "Weakest name": (c) => c.name_score ?? (c.weak ? -9 : 9),
    "Strongest name": (c) => -(c.name_score ?? -9),
    "Lowest AUC": (c) => c.auc ?? 9,
    "Name": () => 0,
  };
  const list = paged(conceptCard, "stack", 20);
  const search = el("input", { type: "search", id: "concept-search", oninput: update });
  const order = el("select", { id: "concept-order", onchange: update }, Object.keys(orders).map((name) => el("option", {}, name)));
  function update() {
    const rank = orders[order.value];
    const found = data.concepts.filter((c) => matches(search.value, c.name, ...c.classes.map(([name]) => name)));
    list.set(found.sort((a, b) => rank(a) - rank(b) || a.name.localeCompare(b.name)));
  }
  update();
  const kind = data.concepts.some((c) => c.evidence === "consistency") ? "consistency" : data.concepts.find((c) => c.evidence)?.evidence;
  const judged = {
    consistency: "The model that named or labelled is also the judge, so this is consistency, not proof.",
    independent: "An independent annotator is the judge.",
  };
  return [
    el("div", { class: "toolbar" }, field("Find a concept or class", search), field("Sort by", order)),
    note(kind
      ? `The name score says how much better a concept agrees with its name than with a lucky random word. Above zero is good. ${judged[kind]}`
      : "These names were not checked, so go by the pictures.",
      " Held-out AUC compares the concept with the annotator's labels of test photos."),
    list.node,
  ];
}
