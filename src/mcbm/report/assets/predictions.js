// The same arithmetic as model/explanation.py.
function decide(values) {
  const { weights, bias, temperature } = data.head;
  const logits = weights.map((own, c) => bias[c] + sum(own.map(([k, weight]) => weight * values[k])));
  const logit = Math.max(...logits);
  const label = logits.indexOf(logit);
  const probability = 1 / sum(logits.map((other) => Math.exp((other - logit) / temperature)));
  const shares = new Map(weights[label].map(([k, weight]) => [k, weight * values[k]]));
  return { label, logit, probability, shares };
}

function bar() {
  return el("span", { class: "track" }, el("span"));
}

function stretch(track, share, largest) {
  const width = (50 * Math.abs(share)) / largest;
  Object.assign(track.firstChild.style, { width: `${width}%`, left: `${share < 0 ? 50 - width : 50}%` });
  track.firstChild.className = share < 0 ? "against" : "for";
}

function conceptRow(k, values, original, changed) {
  const concept = data.concepts[k];
  const [name, chance, amount, track] = [el("span"), el("small"), el("output"), bar()];
  const set = (value) => ((values[k] = value), changed());
  const on = el("input", { type: "checkbox", "aria-label": `Use ${concept.name}`, onchange: () => set(on.checked ? original[k] : 0) });
  const input = el("input", {
    type: "number",
    step: "any",
    "aria-label": `Value of ${concept.name}`,
    oninput: () => Number.isFinite(input.valueAsNumber) && set(input.valueAsNumber),
  });
  const preset = (word) => el("button", { type: "button", "aria-label": `${concept.name}: ${word}`, onclick: () => set(concept[word]) }, word);
  return {
    node: el("div", { class: "row", "data-concept": concept.name },
      el("label", {}, on, el("span", {}, name, weakMark(concept), chance)), track, amount,
      el("span", { class: "controls" }, input, preset("present"), preset("absent"))),
    draw(share, largest) {
      const odds = concept.sharpness * (values[k] - (concept.present + concept.absent) / 2);
      name.textContent = `${values[k] < 0 ? "NOT " : ""}${concept.name}`;
      chance.textContent = `${(100 / (1 + Math.exp(-odds))).toFixed(0)}% present`;
      amount.textContent = signed(share);
      on.checked = values[k] !== 0;
      if (document.activeElement !== input) input.value = values[k].toFixed(2);
      stretch(track, share, largest);
    },
  };
}

function predictionCard(item) {
  const original = new Float32Array(Uint8Array.from(atob(item.values), (c) => c.charCodeAt(0)).buffer);
  const values = Array.from(original);
  const rows = new Map(); // A row stays once shown, so that nothing moves under the user's hands.
  const [list, verdict] = [el("div"), el("h2", { "aria-live": "polite" })];
  const [restTrack, restAmount, total] = [bar(), el("output"), note()];
  const reset = el("button", { type: "button", onclick: () => (Object.assign(values, original), update()) }, "Reset");
  const others = el("select", { "aria-label": "Change another concept", onchange: () => (addRow(Number(others.value)), update(), (others.value = "")) },
    el("option", { value: "", disabled: "", selected: "" }, "Change another concept…"));
  const listAll = () => others.length === 1 && fill(others, {}, data.concepts.map((c, k) => el("option", { value: k }, c.name)));
  fill(others, { onfocus: listAll, onpointerdown: listAll }, []);

  function addRow(k) {
    if (!rows.has(k)) list.append(rows.set(k, conceptRow(k, values, original, update)).get(k).node);
  }
  function update() {
    const { label, logit, probability, shares } = decide(values);
    [...shares].filter(([, share]) => share).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, 5).forEach(([k]) => addRow(k));
    const rest = sum([...shares].filter(([k]) => !rows.has(k)).map(([, share]) => share));
    const largest = Math.max(1e-9, Math.abs(rest), ...[...shares.values()].map(Math.abs));
    rows.forEach((row, k) => row.draw(shares.get(k) ?? 0, largest));
    stretch(restTrack, rest, largest);
    restAmount.textContent = signed(rest);
    total.textContent = `Bias ${signed(data.head.bias[label], 3)}, logit ${signed(logit, 3)}`;
    const right = label === item.truth;
    show(verdict, `${data.classes[label]} (${percent(probability)})`, el("span", { class: right ? "badge right" : "badge" }, right ? "✓ correct" : "✗ wrong"));
    Object.assign(node.dataset, { label: data.classes[label], logit, probability });
  }
  const node = el("article", { class: "card prediction", "data-image": data.photos[item.photo][0] },
    el("div", {}, photo(item.photo), note(data.photos[item.photo][0])),
    el("div", {}, verdict,
      note(`True class: ${data.classes[item.truth]} · Black box: ${data.classes[item.blackBox]}`),
      list,
      el("div", { class: "row" }, el("span", { class: "note" }, "Sum of all other concepts"), restTrack, restAmount),
      el("div", { class: "more" }, total, others, reset)));
  update();
  return node;
}

function predictions() {
  const filters = {
    "All, mistakes first": () => true,
    "Mistakes": (p) => p.label !== p.truth,
    "Disagreements with the black box": (p) => p.label !== p.blackBox,
    "Correct": (p) => p.label === p.truth,
  };
  const list = paged(predictionCard, "stack", 10);
  const search = el("input", { type: "search", id: "prediction-search", oninput: update });
  const filter = el("select", { id: "prediction-filter", onchange: update }, Object.keys(filters).map((name) => el("option", {}, name)));
  function update() {
    list.set(data.predictions.filter(filters[filter.value]).filter((p) =>
      matches(search.value, data.photos[p.photo][0], data.classes[p.truth], data.classes[p.label])));
  }
  update();
  return [
    el("div", { class: "toolbar" }, field("Find a class or file", search), field("Show", filter)),
    note(`${data.predictions.length} of the ${data.metrics.photos} test photos. Switch a concept off or change its value, and the prediction follows. `,
      'Values are in standard deviations; "NOT" means below average.'),
    list.node,
  ];
}
