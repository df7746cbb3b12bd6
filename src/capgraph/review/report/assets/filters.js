// Search and filters. State and stage go by the chosen agent.

const FILTERS = Object.keys(NO_FILTER);

const isFiltered = () => Boolean(view.query || view.states.length || view.stage || view.group || view.differing);

/** Whether the stage removed the tool, added it, or held it back. */
function turnedAt(stage, trail) {
  const steps = stepsOf(trail);
  if (trail.state === "removed") return steps.at(-1).stage === stage;
  if (stage === "deferral") return trail.deferred;
  return stage === "agent-mcp" && steps.some((step) => step.stage === stage);
}

/** A test of some text for each word of the query. `*` is any text, and `files` also finds `file`. */
function queryTests() {
  const words = view.query.toLowerCase().replace(/\(.*/, "").split(/\s+/).filter(Boolean);
  return words.map((word) => {
    const parts = word.includes("*") ? word.split("*") : [word.replace(/(?<=^[a-z]{3,})(s|ing|ed)$/, "")];
    return (text) => parts.reduce((at, part) => (at < 0 ? at : text.indexOf(part, at)), 0) >= 0;
  });
}

/** The servers without tools that the query finds: by name, state or reason, or by a tool that they would have. */
function serversFound() {
  const tests = queryTests();
  const typed = view.query.trim().toLowerCase();
  const finds = (group) => tests.every((test) => test(group.haystack)) || typed.startsWith(group.prefix.toLowerCase());
  return groups.filter((group) => group.prefix && !group.tools.length && (group === view.group || (typed && finds(group))));
}

/** The test that a tool must pass to be shown. */
function currentFilter() {
  const tests = queryTests();
  return (tool) => {
    const trail = trailOf(view.agent, tool);
    return (
      (!view.group || tool.group === view.group) &&
      (!view.states.length || view.states.includes(trail.state)) &&
      (!view.stage || turnedAt(view.stage, trail)) &&
      (!view.differing || agents.some((agent) => trailOf(agent, tool).state !== trail.state)) &&
      tests.every((test) => test(tool.haystack))
    );
  };
}

function stateButton([state, label]) {
  const pressed = view.states.includes(state);
  const states = pressed ? view.states.filter((other) => other !== state) : [...view.states, state];
  return el(
    "button.control",
    { "aria-pressed": pressed, onclick: () => update({ states }) },
    mark(state),
    label,
    el("span.muted", {}, numeral(sum(view.agent.cells, (trail) => trail.state === state))),
  );
}

const groupTitle = (group) => group.name + (group.owner ? ` (of ${group.owner})` : "");

fill(byId("server"), new Option("All servers"), groups.map((group) => new Option(groupTitle(group))));
byId("server").addEventListener("change", ({ target }) => update({ group: groups[target.selectedIndex - 1] ?? null }));
byId("search").addEventListener("input", ({ target }) => update({ query: target.value }));
byId("search").addEventListener("keydown", (event) => {
  if (event.isComposing || !["ArrowDown", "Enter"].includes(event.key)) return;
  event.preventDefault();
  const hits = rows.filter((row) => row.tool).map((row) => row.tool);
  const firstWord = view.query.trim().toLowerCase().split(" ")[0];
  const best = hits.find((tool) => [tool.name, tool.label].some((name) => name.toLowerCase() === firstWord)) ?? hits[0];
  if (best) pointAt(best);
  grid.focus();
});
byId("differing").addEventListener("click", () => update({ differing: !view.differing }));
byId("clear").addEventListener("click", () => {
  update(NO_FILTER);
  byId("search").focus();
});

watch(["agent", "states"], () => refill(byId("states"), Object.entries(STATES).map(stateButton)));
watch(FILTERS, () => {
  if (byId("search").value !== view.query) byId("search").value = view.query;
  byId("server").selectedIndex = groups.indexOf(view.group) + 1;
  byId("differing").setAttribute("aria-pressed", view.differing);
  byId("clear").hidden = !isFiltered();
});
