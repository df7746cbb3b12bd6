// The views that read as a document. Each is drawn only while it is shown.

const GAINS_NAMED = 10;
const DELEGATIONS_UNFOLDED = 24;
const LEVELS = ["error", "warning", "note"];

function documentView(id, keys, draw) {
  watch(["tab", ...keys], () => view.tab === id && fill(byId(id), draw()));
}

/** A heading that starts with `#` is that of a column of numbers. */
function table(headings, lines) {
  const kind = (column) => (headings[column].startsWith("#") ? ".number" : "");
  const heading = (text, column) => el(`th${kind(column)}`, { scope: "col" }, text.replace("#", ""));
  const cell = (content, column) => (column ? el(`td${kind(column)}`, { "data-heading": headings[column].replace("#", "") }, content) : el("th", { scope: "row" }, content));
  const head = el("thead", {}, el("tr", {}, headings.map(heading)));
  return el("div.scroller", {}, el("table", {}, head, el("tbody", {}, lines.map((line) => el("tr", {}, line.map(cell))))));
}

const link = (text, onclick) => el("button.link", { onclick }, named(text));

function showInMatrix(choice) {
  update({ ...NO_FILTER, tab: "matrix", tool: null, ...choice });
  grid.focus();
}

// Token cost

/** What these tools cost the agent. One that is visible and always refused is paid for like any other. */
function costOf(agent, members) {
  const cost = { tools: 0, loaded: 0, deferred: 0 };
  for (const tool of members) {
    const trail = trailOf(agent, tool);
    if (!isVisible(trail)) continue;
    cost.tools += 1;
    cost[trail.deferred ? "deferred" : "loaded"] += tool.tokens;
  }
  return cost;
}

function costTable(subject, entries) {
  const total = ({ cost }) => cost.loaded + cost.deferred;
  const most = Math.max(1, ...entries.map(total));
  const part = (cost, state) => cost[state] > 0 && el(`i.${state}`, { style: { width: `${(100 * cost[state]) / most}%` } });
  const line = ({ name, cost }) => [
    name,
    ...[cost.tools, cost.loaded, cost.deferred].map(numeral),
    el("span.bar", { "aria-hidden": true }, part(cost, "loaded"), part(cost, "deferred")),
  ];
  entries.sort((a, b) => total(b) - total(a));
  return table([subject, "#Visible tools", "#Loaded", "#Deferred", "Solid is loaded, hatched is deferred"], entries.map(line));
}

documentView("cost", ["agent"], () => {
  const ofServer = (group) => ({
    name: link(groupTitle(group), () => showInMatrix({ group })),
    cost: costOf(view.agent, group.tools),
  });
  const ofAgent = (agent) => ({ name: link(agent.name, () => showInMatrix({ agent })), cost: costOf(agent, tools) });
  return [
    el("h2", {}, "Tokens by server"),
    el("p", {}, "Loaded definitions are sent in every request. Deferred ones are sent once ToolSearch finds them, and until then cost only their announcement. All figures are estimates, at four bytes to a token."),
    costTable("Server", groups.map(ofServer).filter(({ cost }) => cost.tools > 0)),
    el("h2", {}, "Tokens by agent"),
    costTable("Agent", agents.map(ofAgent)),
  ];
});

// Delegation

const gainsOf = (delegation) => report.gains[delegation.gains].flatMap(([start, end]) => tools.slice(start, end));

function gainLinks(delegation) {
  const gains = gainsOf(delegation);
  if (!gains.length) return el("span.muted", {}, "none");
  const toolLink = (tool) => el("button.link.mono", { onclick: () => reveal(tool, agents[delegation.agent]) }, tool.name);
  const names = el("span.names", {}, gains.slice(0, GAINS_NAMED).map(toolLink));
  const unfold = () => fill(names, gains.map(toolLink)).children[GAINS_NAMED].focus();
  const more = gains.length - GAINS_NAMED;
  if (more > 0) names.append(el("button.link", { onclick: unfold }, `and ${numeral(more)} more`));
  return names;
}

function delegationLine(delegation) {
  const { through, role, mode, read_only } = delegation;
  const agent = agents[delegation.agent];
  return [
    [through.map((name) => el("span.muted", {}, named(name), " → ")), link(agent.name, () => showInMatrix({ agent }))],
    el("span.launch", {}, dotted(role, mode !== "default" && `${mode} mode`, read_only && "read-only")),
    numeral(delegation.tools),
    gainLinks(delegation),
  ];
}

function delegator(agent, open) {
  const { role, to } = agent.delegates;
  const reached = new Set(to.map((delegation) => delegation.agent)).size;
  const gained = new Set(to.flatMap(gainsOf)).size;
  const summary = el(
    "summary",
    {},
    el("b", {}, named(agent.name)),
    el("span.muted", {}, role === agent.role ? roleName(role) : "if run as the main thread"),
    el("span", {}, `reaches ${count(reached, "agent")}`),
    el(gained ? "b.caution" : "span.muted", {}, `and ${gained ? count(gained, "tool") : "no tool"} beyond its own limits`),
  );
  const details = el("details.delegator", {}, summary);
  const headings = ["Agent", "Runs as", "#Callable tools", "Gained by delegating"];
  const lines = () => to.toSorted((a, b) => gainsOf(b).length - gainsOf(a).length).map(delegationLine);
  details.addEventListener("toggle", () => details.append(table(headings, lines())), { once: true });
  details.open = open;
  return details;
}

documentView("delegation", [], () => {
  const able = agents.filter((agent) => agent.delegates.to.length);
  const unable = agents.filter((agent) => !able.includes(agent));
  const few = sum(able, (agent) => agent.delegates.to.length) <= DELEGATIONS_UNFOLDED;
  return [
    el("h2", {}, "Who can delegate to whom"),
    el("p", {}, "A subagent assembles its tools afresh, so it may have tools that its parent's list leaves out. Each of the subagent's calls is still judged."),
    able.map((agent) => delegator(agent, few || able.length === 1)),
    unable.length > 0 && [
      el("h2", {}, "Start no agent"),
      el("p", {}, "They lack the Agent tool, or the rules leave it no agent to start, also when they are run as the main thread."),
      el("div.names", {}, unable.map((agent) => link(agent.name, () => showInMatrix({ agent })))),
    ],
  ];
});

// Conditions, quotas and flow

const TABLES = [
  ["rules", "Conditional rules", "No rule has a condition."],
  ["quotas", "Quotas", "There is no quota."],
  ["flow", "After untrusted text", "Flow is off, so nothing changes once a conversation has read untrusted text."],
  ["tools", "What tools do", "No tool is described."],
];

documentView("conditions", [], () =>
  TABLES.map(([name, title, empty]) => {
    const entries = report.tables.filter((entry) => entry.table === name);
    const line = ({ text, why, source }) => [el("code", {}, text), why ?? "", el("code.muted", {}, source ?? "")];
    return [el("h2", {}, title), entries.length ? table(["Entry", "Note", "Source"], entries.map(line)) : el("p", {}, empty)];
  }),
);

// Findings

function finding({ level, message, source, remedy }) {
  return el(
    "li.finding",
    {},
    el(`span.level.${level}`, {}, level),
    el("span", {}, prose(message)),
    remedy && el("span.remedy", {}, prose(remedy)),
    source && el("code.muted", {}, source),
  );
}

documentView("findings", [], () => {
  const byLevel = LEVELS.map((level) => report.findings.filter((found) => found.level === level));
  const tally = byLevel.filter((found) => found.length).map((found) => count(found.length, found[0].level));
  return [
    el("h2", {}, tally.join(", ") || "No faults found"),
    el("p", {}, prose("What `capgraph lint` says of the rules, agents and settings.")),
    el("ul", {}, byLevel.flat().map(finding)),
  ];
});
