// The pipeline of the chosen agent: a band as thick as the tools that are left.

const HEIGHT = 44;

/** A ribbon from one span of the left edge to one of the right. Spans are [top, bottom]. */
function ribbon(kind, [a, b], [c, d]) {
  const path = `M0 ${a} C35 ${a} 25 ${c} 60 ${c} H101 V${d} H60 C25 ${d} 35 ${b} 0 ${b} Z`;
  return el(`path.band.${kind}`, { d: path });
}

function ribbons(stage, thickness) {
  const before = thickness(stage.stage === "pool" ? stage.added : stage.left + stage.removed - stage.added);
  const after = thickness(stage.left);
  const lost = stage.removed > 0 && ribbon("lost", [0, before], [0, before]);
  if (stage.stage !== "deferral") return [lost, ribbon("kept", [0, before], [0, after])];
  const { loaded, deferred } = view.agent.flow;
  const split = thickness(loaded.tools);
  const end = split + thickness(deferred.tools);
  return [
    lost,
    loaded.tools > 0 && ribbon("loaded", [0, split], [0, split]),
    deferred.tools > 0 && ribbon("deferred", [split, Math.max(before, end)], [split + 4, end + 4]),
  ];
}

function stageButton(stage, thickness) {
  const added = stage.stage !== "pool" && stage.added && `+${numeral(stage.added)}`;
  const change = [added, stage.removed && `−${numeral(stage.removed)}`].filter(Boolean).join(" ");
  const pressed = view.stage === stage.stage;
  return el(
    "button.stage",
    {
      "aria-pressed": pressed,
      title: `${stage.added} added, ${stage.removed} removed, ${stage.left} left`,
      onclick: () => update({ stage: pressed ? null : stage.stage }),
    },
    el("span.label.clip", {}, stage.label),
    el("span", {}, el("b", {}, numeral(stage.left)), el("small", {}, change)),
    el("svg", { viewBox: `0 0 100 ${HEIGHT}`, preserveAspectRatio: "none" }, ribbons(stage, thickness)),
  );
}

function outcome(state, share, cost) {
  const tokens = share.tools > 0 && el("span.muted", {}, ` ~${numeral(share.tokens)} tokens ${cost}`);
  return el("p", {}, mark(state), el("b", {}, `${numeral(share.tools)} ${state}`), tokens);
}

watch(["agent", "stage"], () => {
  const { stages, loaded, deferred, refused, saved } = view.agent.flow;
  const most = Math.max(1, ...stages.map((stage) => stage.left + stage.removed));
  const thickness = (number) => (number ? Math.max(1.5, (number / most) * (HEIGHT - 4)) : 0);
  refill(
    byId("flow"),
    stages.map((stage) => stageButton(stage, thickness)),
    el(
      "div",
      { id: "outcome" },
      outcome("loaded", loaded, "a request"),
      outcome("deferred", { ...deferred, tokens: Math.abs(saved) }, saved < 0 ? "more than loading them" : "saved"),
      refused.tools > 0 && el("p", {}, mark("refused"), el("b", {}, numeral(refused.tools)), " of these always refused"),
    ),
  );
});
