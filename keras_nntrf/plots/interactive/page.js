// The page around the plot. A row is an index into the plot's first trace, and into `data`'s lists.
const byId = (id) => document.getElementById(id);
const plot = document.querySelector(".js-plotly-plot"), data = JSON.parse(plot.layout.meta);
const { x, y } = plot.data[0], rows = [...x.keys()], [[, titles], ...fields] = data.fields;
const REACH_OF_CLICK = 20, AREA_PER_NAME = 10000, MOST_MISTAKES = 30;
let coloring, boxes, selected, pressed; // `boxes` has the legend's checkbox for each code in use
let points = new Map(); // the shown rows within the view, and their places in pixels
const isShown = (row) => boxes.get(coloring.codes[row]).checked;
const distance = (a, b) => Math.hypot(a.left - b.left, a.top - b.top);
const overlap = (a, b) =>
  b.left < a.right && a.left < b.right && b.top < a.bottom && a.top < b.bottom;

// Strings become text nodes, so users' text is never read as HTML. It may wrap after underscores.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  const wrappable = (text) => text.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]);
  made.append(...children.flatMap((part) => (typeof part === "string" ? wrappable(part) : part)));
  return made;
}

function colorBy(name) {
  coloring = data.colorings[name];
  for (const button of byId("colorings").children) button.ariaPressed = button.textContent === name;
  const groups = [...Map.groupBy(rows, (row) => coloring.codes[row])].sort(([a], [b]) => a - b);
  boxes = new Map(groups.map(([code]) => [code, element("input", { type: "checkbox" })]));
  byId("entries").replaceChildren(...groups.map(([code, members]) => {
    const dot = element("i", { style: `background: ${coloring.colors[code]}` });
    const text = element("span", { dir: "auto" }, coloring.names[code]);
    const onclick = () => showOnly((box) => box === boxes.get(code));
    return element("li", {}, element("label", {}, boxes.get(code), dot, text, `${members.length}`),
      element("button", { onclick, ariaLabel: `Only ${coloring.names[code]}` }, "only"));
  }));
  search((byId("search").value = ""));
  showOnly(() => true);
}

function search(words) {
  const folded = (text) => text.normalize("NFKC").toLowerCase().replaceAll("_", " ").trim();
  for (const [code, box] of boxes) {
    box.closest("li").hidden = !folded(coloring.names[code]).includes(folded(words));
  }
  byId("show").textContent = words ? "Show these" : "Show all";
}

function showOnly(isWanted) {
  for (const box of boxes.values()) box.checked = isWanted(box);
  const colors = coloring.codes.map((code) => coloring.colors[code]);
  const shownX = rows.map((row) => (isShown(row) ? x[row] : null));
  Plotly.restyle(plot, { x: [shownX], "marker.color": [colors] }, 0);
  const [[, labels], [, predictions]] = fields;
  const worst = data.mistakes.filter(isShown).slice(0, MOST_MISTAKES);
  byId("mistakes").replaceChildren(...worst.map((row) => {
    const text = `${titles[row]}: ${labels[row]}, predicted as ${predictions[row]}`;
    return element("li", {}, element("button", { onclick: () => find(row) }, text));
  }));
}

function find(row) {
  const around = (value, [low, high]) => [value - (high - low) / 2, value + (high - low) / 2];
  const view = { "xaxis.range": around(x[row], plot.layout.xaxis.range),
    "yaxis.range": around(y[row], plot.layout.yaxis.range) };
  describe((selected = row));
  if (!points.has(row)) Plotly.relayout(plot, view);
  byId("map").scrollIntoView({ block: "nearest" });
}

function describe(row) {
  const point = points.get(row);
  byId("ring").style = point ? `left: ${point.left}px; top: ${point.top}px` : "display: none";
  if (row === undefined) return;
  const lines = fields.filter(([, texts]) => texts[row] !== null).map(([name, texts]) =>
    element("p", {}, element("b", {}, name), ": ", element("bdi", {}, texts[row] || "missing")));
  byId("details").replaceChildren(element("h2", {}, titles[row]), ...lines);
}

// Return the row nearest to the pointer. Of the rows right under it, the top one wins.
function rowAt({ clientX, clientY }) {
  const { left, top } = plot.getBoundingClientRect();
  let found, least = REACH_OF_CLICK;
  for (const [row, point] of points) {
    const gap = Math.max(distance(point, { left: clientX - left, top: clientY - top }), 3);
    if (gap <= least) [found, least] = [row, gap];
  }
  return found;
}

// Return the point where rows lie densest. Their mean or median could be between two clusters.
function densest(members) {
  const step = Math.ceil(members.length / 100);
  const sample = members.filter((_, i) => i % step === 0).map((row) => points.get(row));
  const density = sample.map((a) => sample.reduce((sum, b) => sum + 1 / (10 + distance(a, b)), 0));
  return sample[density.indexOf(Math.max(...density))];
}

// Name the classes that have most rows in view. A name that would cover another is left out.
function placeNames() {
  const named = coloring.num_classes ? coloring : Object.values(data.colorings)[0];
  const groups = [...Map.groupBy(points.keys(), (row) => named.codes[row])];
  const most = (byId("named").checked * plot.clientWidth * plot.clientHeight) / AREA_PER_NAME;
  const taken = [...plot.querySelectorAll(".modebar")].map((bar) => bar.getBoundingClientRect());
  byId("naming").hidden = !named.num_classes;
  byId("names").replaceChildren();
  for (const [code, members] of groups.sort(([, a], [, b]) => b.length - a.length).slice(0, 300)) {
    if (code >= named.num_classes || byId("names").children.length >= most) continue;
    const style = `border-color: ${named.colors[code]}`;
    const tag = element("span", { style }, named.names[code]);
    const { width, height } = byId("names").appendChild(tag).getBoundingClientRect();
    const { left, top } = densest(members);
    tag.style.left = `${Math.max(0, Math.min(left - width / 2, plot.clientWidth - width))}px`;
    tag.style.top = `${top > height + 30 ? top - height - 5 : top + 5}px`;
    const box = tag.getBoundingClientRect();
    if (taken.some((other) => overlap(box, other))) tag.remove();
    else taken.push(box);
  }
}

plot.on("plotly_afterplot", () => {
  const { xaxis, yaxis, width, height } = plot._fullLayout;
  const pixels = (axis, value) => axis._offset + axis.l2p(value);
  const placed = (row) => [row, { left: pixels(xaxis, x[row]), top: pixels(yaxis, y[row]) }];
  const isInView = ([, { left, top }]) => left >= 0 && left <= width && top >= 0 && top <= height;
  points = new Map(rows.filter(isShown).map(placed).filter(isInView));
  placeNames();
  describe(selected);
});
// While the points are dragged, their names would stay behind.
plot.on("plotly_relayouting", () => {
  if (plot.layout.dragmode === "pan") byId("names").replaceChildren();
});
plot.onpointerdown = (event) => (pressed = event); // Plotly's click for a tap has no position
plot.onclick = ({ target }) => target.closest(".modebar") || describe((selected = rowAt(pressed)));
plot.onpointermove = (event) => selected === undefined && !event.buttons && describe(rowAt(event));
byId("entries").onchange = () => showOnly((box) => box.checked);
byId("search").oninput = (event) => search(event.target.value);
byId("show").onclick = () => showOnly((box) => !box.closest("li").hidden);
byId("named").onchange = placeNames;
byId("worst").hidden = !data.mistakes.length;
byId("notes").append(...data.notes.filter(Boolean).map((note) => element("span", {}, note)));
byId("colorings").append(...Object.keys(data.colorings).map((name) =>
  element("button", { onclick: () => colorBy(name) }, name)));
colorBy(Object.keys(data.colorings)[0]);
new ResizeObserver(() => Plotly.Plots.resize(plot)).observe(byId("map"));
