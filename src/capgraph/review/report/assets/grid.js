// The matrix. Only the rows in view exist, so the grid itself keeps the focus and points at its active cell.

const ROW = 26;
const OVERSCAN = 6;
const LEAD = 2; // the name and the tokens come before the agents
const WIDE = { lead: 304, column: 72 }; // what level headings need; with less room they stand on end
/** Goes without saying in a server's row. The page's header tells when all are recorded. */
const USUAL_STATE = groups.some((group) => group.state === "connected") ? "connected" : "recorded";

const grid = byId("grid");
const head = byId("grid-head");
const body = byId("grid-body");

/** Each is `{group, tools, open}` or `{tool}`. Row -1 is the header. */
let rows = [];
let cursor = { row: 0, column: LEAD + report.chosen };
/** A filter opens every server, and what is folded meanwhile lasts only as long as it does. */
let foldedInFilter = new Set();

let printing = false;

const folded = () => (printing ? new Set() : isFiltered() ? foldedInFilter : view.folded);
const cellId = (row, column) => `cell-${row + 1}-${column}`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function layOut() {
  const passes = currentFilter();
  const found = serversFound();
  let shown = 0;
  rows = groups.flatMap((group) => {
    const members = group.tools.filter(passes);
    if (!members.length && isFiltered() && group !== view.group && !found.includes(group)) return [];
    const open = !folded().has(group);
    shown += members.length;
    return [{ group, tools: members, open }, ...(open ? members.map((tool) => ({ tool })) : [])];
  });
  cursor.row = Math.min(cursor.row, rows.length - 1);
  body.style.height = `${rows.length * ROW}px`;
  grid.setAttribute("aria-rowcount", rows.length + 1);
  byId("shown").textContent = (isFiltered() ? `${numeral(shown)} of ` : "") + count(tools.length, "tool");
  byId("no-match").hidden = rows.length > 0;
}

function headerCells() {
  const role = "columnheader";
  const agentCell = (agent) =>
    el("div.agent", { role, title: dotted(agent.name, agent.role) }, named(agent.name), el("small", {}, agent.role));
  return [el("div", { role }, "Tool"), el("div", { role }, "Tokens"), ...agents.map(agentCell)];
}

function groupCells({ group, tools: members, open }) {
  const troubled = !["connected", "recorded", null].includes(group.state);
  const note = dotted(group.owner && `of ${group.owner}`, group.state !== USUAL_STATE && group.state, !group.tools.length && group.detail);
  const agentCell = (agent) => {
    const states = new Set(members.map((tool) => trailOf(agent, tool).state));
    const [state] = states;
    if (!open && states.size === 1) return el("div", { role: "gridcell", "aria-label": `All: ${stateName(state)}` }, mark(state));
    const seen = sum(members, (tool) => isVisible(trailOf(agent, tool)));
    const label = `${seen} of ${members.length} visible`;
    return el("div", { role: "gridcell", "aria-label": label, title: label }, seen > 0 && numeral(seen));
  };
  return [
    el(
      members.length ? "div" : group.tools.length ? "div.barren" : "div.barren.wide",
      { role: "rowheader", "aria-expanded": members.length ? open : null, title: dotted(groupTitle(group), group.detail) },
      el("bdi.clip", {}, group.name),
      members.length > 0 && el("span", {}, numeral(members.length)),
      note && el(troubled ? "span.clip.caution" : "span.clip", {}, note),
    ),
    el("div", { role: "gridcell" }, members.length > 0 && numeral(sum(members, (tool) => tool.tokens))),
    ...agents.map(agentCell),
  ];
}

function toolCells({ tool }) {
  const agentCell = (agent) => {
    const { state } = trailOf(agent, tool);
    const selected = tool === view.tool && agent === view.agent;
    return el("div", { role: "gridcell", "aria-label": stateName(state), "aria-selected": selected }, mark(state));
  };
  return [
    el("div", { role: "rowheader", title: tool.name }, el("code.clip", {}, tool.label)),
    el("div", { role: "gridcell" }, numeral(tool.tokens)),
    ...agents.map(agentCell),
  ];
}

function rowElement(index) {
  const row = rows[index];
  const cells = index < 0 ? headerCells() : row.group ? groupCells(row) : toolCells(row);
  cells.forEach((cell, column) => (cell.id = cellId(index, column)));
  cells[LEAD + agents.indexOf(view.agent)].classList.add("current");
  const style = index < 0 ? {} : { top: `${index * ROW}px` };
  return el(row?.group ? "div.row.group" : "div.row", { role: "row", "aria-rowindex": index + 2, style }, cells);
}

const drawn = new Map();

/** Keep the rows in view and the cursor's, in order, touching none that is there already. */
function drawRows() {
  const first = printing ? 0 : Math.max(0, Math.floor(grid.scrollTop / ROW) - OVERSCAN);
  const last = Math.min(rows.length, printing ? Infinity : Math.ceil((grid.scrollTop + grid.clientHeight) / ROW) + OVERSCAN);
  const wanted = new Set(cursor.row < 0 ? [] : [cursor.row]);
  for (let index = first; index < last; index++) wanted.add(index);
  for (const [index, node] of drawn) {
    if (wanted.has(index)) continue;
    node.remove();
    drawn.delete(index);
  }
  let next = null;
  for (const index of [...wanted].sort((a, b) => b - a)) {
    if (!drawn.has(index)) drawn.set(index, body.insertBefore(rowElement(index), next));
    next = drawn.get(index);
  }
  grid.querySelector(".active")?.classList.remove("active");
  byId(cellId(cursor.row, cursor.column)).classList.add("active");
  grid.setAttribute("aria-activedescendant", cellId(cursor.row, cursor.column));
}

function redraw() {
  layOut();
  drawn.clear();
  fill(body);
  fill(head, rowElement(-1));
  drawRows();
}

function moveTo(row, column) {
  cursor = { row: clamp(row, -1, rows.length - 1), column: clamp(column, 0, LEAD + agents.length - 1) };
  const top = Math.max(0, cursor.row) * ROW;
  grid.scrollTop = clamp(grid.scrollTop, top + ROW + head.offsetHeight - grid.clientHeight, top);
  drawRows();
  const cell = byId(cellId(cursor.row, cursor.column));
  cell.parentNode.firstChild.scrollIntoView({ block: "nearest" }); // on a narrow window the page scrolls too
  const covered = cell.parentNode.firstChild.offsetWidth;
  const least = cell.offsetLeft + cell.offsetWidth - grid.clientWidth;
  grid.scrollLeft = cursor.column ? clamp(grid.scrollLeft, least, cell.offsetLeft - covered) : 0;
}

/** Put the cursor on the chosen agent's cell of a tool. */
function pointAt(tool) {
  redraw();
  moveTo(rows.findIndex((row) => row.tool === tool), LEAD + agents.indexOf(view.agent));
}

/** Go to a tool's cell from elsewhere in the page. */
function reveal(tool, agent) {
  view.folded.delete(tool.group);
  update({ ...NO_FILTER, tab: "matrix", agent, tool });
  pointAt(tool);
  grid.focus();
}

function activate() {
  const row = rows[cursor.row];
  if (row?.group && !row.group.tools.length) {
    update({ ...NO_FILTER, group: row.group, tool: null });
  } else if (row?.group) {
    if (!folded().delete(row.group)) folded().add(row.group);
    redraw();
  } else {
    update({ agent: agents[cursor.column - LEAD] ?? view.agent, tool: row?.tool ?? null });
  }
  moveTo(cursor.row, cursor.column);
}

/** Where each key takes the cursor. */
function destination({ key, ctrlKey, metaKey }) {
  const { row, column } = cursor;
  const page = Math.floor((grid.clientHeight - head.offsetHeight) / ROW);
  const far = ctrlKey || metaKey;
  return {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    PageUp: [row - page, column],
    PageDown: [row + page, column],
    Home: [far ? -1 : row, 0],
    End: [far ? Infinity : row, Infinity],
  }[key];
}

grid.style.setProperty("--agents", agents.length);
grid.style.setProperty("--row", `${ROW}px`);
grid.addEventListener("scroll", drawRows, { passive: true });
new ResizeObserver(() => {
  grid.classList.toggle("dense", grid.offsetWidth < WIDE.lead + agents.length * WIDE.column);
  drawRows();
}).observe(grid);

grid.addEventListener("keydown", (event) => {
  const to = destination(event);
  if (event.altKey || !(to || event.key === "Enter" || event.key === " ")) return;
  event.preventDefault();
  if (to) moveTo(...to);
  else activate();
});
grid.addEventListener("click", ({ target }) => {
  const cell = target.closest(".row > *");
  if (!cell) return;
  const [, row, column] = cell.id.split("-").map(Number);
  cursor = { row: row - 1, column };
  activate();
});

watch(FILTERS, () => {
  foldedInFilter = new Set();
  cursor.row = 0;
  grid.scrollTop = 0;
});
watch(["agent"], () => (cursor.column = LEAD + agents.indexOf(view.agent)));
watch([...FILTERS, "agent", "tool"], redraw);

// Paper has no scrolling and no folding, so every row is drawn for it.
function setPrinting(on) {
  printing = on;
  redraw();
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", ({ matches }) => setPrinting(matches));
