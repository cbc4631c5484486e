function classes() {
  const mistakes = data.confusions.filter(([truth, label]) => truth !== label);
  let chosen = mistakes[0]?.slice(0, 2) ?? [0, 1];
  const body = el("div", { class: "stack" });
  const chips = el("div", { class: "chips" });
  const picker = el("select", { id: "class-picker" }, data.classes.map((name, c) => el("option", { value: c }, name)));

  function choose(next) {
    chosen = [...new Set(next)];
    show(chips, chosen.map((c) => el("button", {
      type: "button",
      "aria-label": `Remove ${data.classes[c]}`,
      onclick: () => (choose(chosen.filter((other) => other !== c)), picker.focus()),
    }, `${data.classes[c]} ×`)));
    const all = chosen.flatMap((c) => data.head.weights[c].toSorted((a, b) => Math.abs(b[1]) - Math.abs(a[1])).map(([k, weight]) => {
      const { name, weak } = data.concepts[k];
      return { ends: [`${weight < 0 ? "NOT " : ""}${name}${weak ? " (weak name)" : ""}`, data.classes[c]], weight };
    }));
    const floor = Math.min(0.1, Math.max(0, ...all.map((flow) => Math.abs(flow.weight))) / 10);
    const flows = all.filter((flow) => Math.abs(flow.weight) > floor);
    const count = (keep) => sum(data.confusions.filter(keep).map(([, , n]) => n));
    const rows = chosen.map((c) => [
      data.classes[c],
      ...chosen.map((other) => count(([truth, label]) => truth === c && label === other)),
      count(([truth, label]) => truth === c && !chosen.includes(label)),
    ]);
    show(body,
      card("What each class rests on",
        note(`Width is weight; those under ${fixed(floor)} are left out. "NOT" marks a negative weight, drawn in orange.`),
        flows.length ? sankey(flows) : note("Choose a class that has weights.")),
      card("Confusions between them", table(["True \\ predicted", ...chosen.map((c) => data.classes[c]), "Other"], rows)));
  }
  choose(chosen);
  const compare = (pair) => el("button", { type: "button", onclick: () => (choose(pair), picker.focus()) }, "Compare");
  return [
    el("div", { class: "toolbar" }, field("Class", picker),
      el("button", { type: "button", onclick: () => choose([...chosen, Number(picker.value)]) }, "Add"), chips),
    body,
    mistakes.length > 0 && card("The commonest mistakes", table(["True", "Predicted", "Photos", ""],
      mistakes.slice(0, 10).map(([truth, label, n]) => [data.classes[truth], data.classes[label], n, compare([truth, label])]))),
  ];
}
