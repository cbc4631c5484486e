function regionCard(region) {
  const more = region.concepts.length - 6;
  return el("article", { class: "card region" },
    el("h2", {}, `Region ${region.id}`, region.name && `: ${region.name}`),
    el("div", { class: "strip" }, region.photos.map((pair) => photo(...pair))),
    note(region.concepts.length ? `Read by ${region.concepts.slice(0, 6).join("; ")}` : "No concept reads it", more > 0 && ` and ${more} more`));
}

function regions() {
  const list = paged(regionCard, "columns", 20);
  list.set([...data.regions].sort((a, b) => b.concepts.length - a.concepts.length));
  return [
    note("A region is a kind of place that the backbone finds in many photos. To name one, and its concepts with it: mcbm concepts name-region RUN NUMBER NAME"),
    list.node,
  ];
}
