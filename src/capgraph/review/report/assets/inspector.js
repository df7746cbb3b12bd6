// Beside the grid: the trail of the chosen tool, or else a server that a search found, or what the chosen agent loses.

const REASONS_LISTED = 12;

function stepItem(step, tool, { stops, stage = step.stage }) {
  const details = [
    ["Rule", step.rule && el("code", {}, step.rule)],
    ["Source", step.source && el("code", {}, step.source)],
    ["Remedy", step.remedy && prose(step.remedy.join(tool.name))],
  ].filter(([, value]) => value);
  return el(
    stops ? "li.step.stops" : "li.step",
    {},
    el("span.sign", { role: "img", "aria-label": stops ? "stopped" : "passed" }, stops ? "✕" : "✓"),
    el("span.stage-name", {}, stage),
    el("span.reason", {}, step.reason),
    details.length > 0 && el("dl", {}, details.map(([term, value]) => [el("dt", {}, term), el("dd", {}, value)])),
  );
}

const SIGNS = { allow: "✓", ask: "?", deny: "✕", confined: "▣" };

function callItem({ verdict, topic, text, source }) {
  return el(
    `li.step.${verdict}`,
    {},
    el("span.sign", { role: "img", "aria-label": verdict }, SIGNS[verdict]),
    el("span.stage-name", {}, topic),
    el("span.reason", {}, prose(text), source && el("code.place", {}, source)),
  );
}

function toolDetails(tool, agent) {
  const trail = trailOf(agent, tool);
  const steps = stepsOf(trail);
  const { group } = tool;
  const origin = group.state ? dotted(`server ${groupTitle(group)}`, group.state === "recorded" && "recorded") : group.name;
  const stopsAt = trail.state === "removed" ? steps.length - 1 : -1;
  return [
    el("button.close", { "aria-label": "Close the trail", onclick: closeTrail }, "×"),
    el("h2", {}, named(tool.name)),
    el("p.muted", {}, dotted(origin, `~${count(tool.tokens, "token")}`)),
    el("p.verdict", {}, mark(trail.state), el("b", {}, stateName(trail.state)), " for ", named(agent.name)),
    trail.state === "absent" && el("p", {}, "Only ", named(group.owner), " declares this server."),
    el(
      "ol",
      { "aria-label": "Trail" },
      steps.map((step, index) => stepItem(step, tool, { stops: index === stopsAt })),
      trail.refused !== null && stepItem(report.steps[trail.refused], tool, { stops: true, stage: "call" }),
    ),
    trail.calls.length > 0 && [
      el("h3", {}, "On each call"),
      el("ol", { "aria-label": "On each call" }, trail.calls.map((note) => callItem(report.calls[note]))),
    ],
    tool.description && el("details", {}, el("summary.muted", {}, "Description"), el("p.quoted", {}, tool.description)),
  ];
}

/** The commonest reasons for the agent's tools that are in this state. */
function tally(agent, state, title) {
  const counts = new Map();
  for (const trail of agent.cells.filter((trail) => trail.state === state)) {
    const step = report.steps[trail.refused ?? trail.steps.at(-1)];
    const key = `${step.reason}\n${step.source}`;
    counts.set(key, [step, (counts.get(key)?.[1] ?? 0) + 1]);
  }
  const sorted = [...counts.values()].sort((a, b) => b[1] - a[1]);
  const rest = sum(sorted.slice(REASONS_LISTED), ([, number]) => number);
  const item = ([{ reason, source }, number]) =>
    el("li", {}, el("span.number", {}, numeral(number)), el("span", {}, reason, source && el("code", {}, source)));
  const items = [...sorted.slice(0, REASONS_LISTED), ...(rest ? [[{ reason: "for other reasons" }, rest]] : [])];
  return items.length > 0 && [el("h3", {}, title), el("ul.tally", {}, items.map(item))];
}

function agentDetails(agent) {
  return [
    el("h2", {}, named(agent.name)),
    el("p.muted", {}, agent.description || "Choose a cell to follow that tool through the stages."),
    tally(agent, "refused", "Visible, but always refused"),
    tally(agent, "removed", "Removed"),
  ];
}

function serverDetails({ name, state, detail, source, remedy }) {
  const step = { stage: state, reason: detail ?? "it offers no tools", source, remedy: remedy && [remedy] };
  return [el("h2", {}, named(name)), el("p.muted", {}, "server"), el("ol.server", {}, stepItem(step, {}, { stops: true }))];
}

function closeTrail() {
  update({ tool: null });
  grid.focus({ preventScroll: true });
}

watch(["agent", "tool", "query", "group"], () => {
  const servers = serversFound().flatMap(serverDetails);
  const details = view.tool ? toolDetails(view.tool, view.agent) : servers.length ? servers : agentDetails(view.agent);
  const inspector = fill(byId("inspector"), details);
  inspector.classList.toggle("open", view.tool !== null);
  inspector.scrollTop = 0;
});
