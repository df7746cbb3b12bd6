// The report's data, what the reader has chosen, and the one way that anything gets into the page.

const report = JSON.parse(document.getElementById("data").textContent);
const { agents, groups, tools } = report;

const dotted = (...parts) => parts.filter(Boolean).join(" · ");

const STATES = { loaded: "Loaded", deferred: "Deferred", removed: "Removed", refused: "Visible, refused" };
const FOLD_ABOVE = 200;

for (const agent of agents) {
  agent.cells = Array(tools.length);
  let start = 0;
  for (const [trail, length] of agent.runs) agent.cells.fill(report.trails[trail], start, (start += length));
}
for (const group of groups) {
  group.tools = [];
  group.haystack = dotted(group.name, group.prefix, group.state, group.detail).toLowerCase();
}
tools.forEach((tool, index) => {
  tool.index = index;
  tool.group = groups[tool.group];
  tool.group.tools.push(tool);
  tool.haystack = `${tool.name} ${tool.label} ${tool.group.name} ${tool.description}`.toLowerCase();
});

const NO_FILTER = { query: "", states: [], stage: null, group: null, differing: false };

/** Changed only through `update`, which draws what depends on it. */
const view = {
  ...NO_FILTER,
  tab: "matrix",
  agent: agents[report.chosen],
  tool: null,
  folded: new Set(tools.length > FOLD_ABOVE ? groups.slice(1) : []),
};
const painters = [];

/** Have `paint` run at the start, and whenever one of these parts of the view changes. */
function watch(keys, paint) {
  painters.push({ keys, paint });
}

function update(change) {
  const changed = Object.keys(change).filter((key) => view[key] !== change[key]);
  Object.assign(view, change);
  for (const { keys, paint } of painters) {
    if (keys.some((key) => changed.includes(key))) paint();
  }
}

const trailOf = (agent, tool) => agent.cells[tool.index];
const isVisible = (trail) => trail.state !== "removed" && trail.state !== "absent";
const stateName = (state) => STATES[state] ?? "Not a candidate";
const roleName = (role) => (role === "main" ? "main thread" : `as ${role}`);
const stepsOf = (trail) => trail.steps.map((step) => report.steps[step]);

const byId = (id) => document.getElementById(id);
const numeral = new Intl.NumberFormat("en").format;
const count = (number, noun) => `${numeral(number)} ${noun}${number === 1 ? "" : "s"}`;
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

/** An element from `tag.class.class`. Strings become text nodes: nothing here ever parses markup. */
function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.addEventListener("click", value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(2).filter(Boolean));
  return node;
}

/** Like `fill` for a row of buttons, and the focus stays on the one in the same place. */
function refill(node, ...children) {
  const focused = [...node.children].indexOf(document.activeElement);
  fill(node, ...children).children[focused]?.focus();
}

const mark = (state) => el(`i.mark.${state}`, { "aria-hidden": true });
/** A message of capgraph's, with what stands in backticks set as code. */
const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", {}, part) : part));
/** An untrusted name, whose direction of writing cannot leak into its neighbours. */
const named = (name) => el("bdi", {}, name);
