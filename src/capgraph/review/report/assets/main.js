// The frame: tabs, the agent chooser, the theme and the keys that work everywhere.

const tabs = [...byId("tabs").children];
const panelOf = (tab) => tab.getAttribute("aria-controls");

for (const tab of tabs) tab.addEventListener("click", () => update({ tab: panelOf(tab) }));
byId("tabs").addEventListener("keydown", ({ key, target }) => {
  const at = tabs.indexOf(target);
  const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[key];
  if (to === undefined) return;
  tabs.at(to).focus();
  tabs.at(to).click();
});
watch(["tab"], () => {
  for (const tab of tabs) {
    const selected = panelOf(tab) === view.tab;
    tab.setAttribute("aria-selected", selected);
    tab.tabIndex = selected ? 0 : -1;
    byId(panelOf(tab)).hidden = !selected;
  }
  byId("viewpoint").hidden = !["matrix", "cost"].includes(view.tab);
});

fill(byId("agent"), agents.map((agent) => new Option(agent.name)));
byId("agent").addEventListener("change", ({ target }) => update({ agent: agents[target.selectedIndex] }));
watch(["agent"], () => {
  const { role, mode, read_only, source, unavailable } = view.agent;
  byId("agent").selectedIndex = agents.indexOf(view.agent);
  fill(
    byId("launch"),
    dotted(roleName(role), `${mode} mode`, read_only && "read-only", source),
    unavailable && [" · ", el("span.caution", {}, `unavailable: ${unavailable}`)],
  );
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const { dataset } = document.documentElement;
const isDark = () => (dataset.theme ? dataset.theme === "dark" : prefersDark.matches);
const showTheme = () => byId("theme").setAttribute("aria-pressed", isDark());
prefersDark.addEventListener("change", showTheme);
byId("theme").addEventListener("click", () => {
  dataset.theme = isDark() ? "light" : "dark";
  showTheme();
});

addEventListener("keydown", (event) => {
  if (event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape" && view.tool && view.tab === "matrix") closeTrail();
  if (event.key !== "/") return;
  event.preventDefault();
  update({ tab: "matrix" });
  byId("search").focus();
  byId("search").select();
});

document.title = `${report.project} · capgraph report`;
byId("project").textContent = report.project;
byId("facts").textContent = dotted(
  count(agents.length, "agent"),
  count(sum(groups, (group) => group.state !== null), "server"),
  ...report.facts,
);
byId("finding-count").textContent = numeral(report.findings.length);
showTheme();
fill(byId("made"), prose(report.made));
for (const { paint } of painters) paint();
followAddress();
watch(Object.keys(ADDRESSED), recordAddress);
