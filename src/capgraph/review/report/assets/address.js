// Every view has an address, so that it can be sent, reloaded, and left with Back.

/** Names are not unique: two agents may each have a server `db`. A later namesake gets `~2`, and so on. */
function byName(items, nameOf) {
  const [named, seen] = [new Map(), new Map()];
  for (const item of items) {
    const number = seen.set(nameOf(item), (seen.get(nameOf(item)) ?? 0) + 1).get(nameOf(item));
    named.set(nameOf(item) + (number > 1 ? `~${number}` : ""), item);
  }
  return { read: (text) => named.get(text), write: (item) => [...named].find(([, other]) => other === item)[0] };
}

const oneOf = (words) => byName(words, String);
const ADDRESSED = {
  tab: oneOf([...document.querySelectorAll("[role=tabpanel]")].map((panel) => panel.id)),
  agent: byName(agents, (agent) => agent.name),
  tool: byName(tools, (tool) => tool.name),
  group: byName(groups, (group) => group.name),
  stage: oneOf(agents[0].flow.stages.map(({ stage }) => stage)),
  query: { read: String, write: String },
  states: { read: (text) => text.split(",").filter((state) => Object.hasOwn(STATES, state)), write: String },
  differing: { read: Boolean, write: String },
};
const START = { ...view };

function address() {
  const parts = Object.entries(ADDRESSED)
    .filter(([key]) => view[key] !== START[key] && String(view[key]))
    .map(([key, { write }]) => [key, write(view[key])]);
  return `#${new URLSearchParams(parts)}`;
}

let following = false;

function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const chosen = ([key, { read }]) => [key, (given.has(key) && read(given.get(key))) || START[key]];
  const change = Object.fromEntries(Object.entries(ADDRESSED).map(chosen));
  following = true;
  view.folded.delete(change.tool?.group);
  update(change);
  if (view.tool && view.tab === "matrix") pointAt(view.tool);
  following = false;
}

/** Each view is an entry in the history, but a search is only one however many keys it takes. */
function recordAddress() {
  const [old, now] = [location.hash || "#", address()];
  if (following || old === now) return;
  const [before, after] = [old, now].map((hash) => new URLSearchParams(hash.slice(1)));
  const typing = before.has("query") && after.has("query") && before.get("query") !== after.get("query");
  history[typing ? "replaceState" : "pushState"](null, "", now);
}

addEventListener("popstate", followAddress);
