// The page of a run that was measured.

const { measured } = profile;

const HELD = [
  ["weights", "weights", "#3b78d8"], ["packed", "packed weights", "#8fb4ee"], ["optimizer_state", "optimiser state", "#a78bda"],
  ["state", "state", "#e8c547"], ["constants", "constants", "#5b6575"], ["inputs_and_outputs", "inputs and outputs", "#f0a63c"],
  ["scratch", "scratch", "#9aa4b2"],
].filter(([key]) => measured.bytes[key]);

const timeOf = (step) => step.nanoseconds ?? 0;
const inArena = (step) => step.live_bytes - memory.always_live_bytes;
const unitFor = (time) => [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => time >= size) ?? [1, "ns"];
const duration = (time) => `${+(time / unitFor(time)[0]).toPrecision(3)} ${unitFor(time)[1]}`;
const PASSES = [["forward", "#e4606d"], ["backward", "#3b78d8"], ["update", "#f0a63c"]]
  .filter(([pass]) => ops.some((op) => op.pass === pass));

function showFigures() {
  const shares = (groups) => groups.map((group) => `${percent(shareOf(group))} ${group.name}`);
  const [first = "No work", ...others] = shares(timesBy((op) => (PASSES.length > 1 ? op.pass : op.name)).slice(0, 3));
  const { weights, packed, arena } = measured.bytes;
  const peak = steps[memory.peak_step];
  figures(`Measured on ${measured.device}.`, [
    [duration(measured.nanoseconds), `in ${count(steps.length)} steps of ${count(ops.length)} ops`],
    [first, others.join(", ")],
    [bytes(memory.total_bytes), `in all; ${bytes(weights)} of weights, ${bytes(packed)} packed`],
    [`${bytes(arena)} arena`, peak ? `fullest at step ${memory.peak_step}, ${opName(ops[peak.op])}` : "no temporaries"],
  ]);
}

function showMemory() {
  const arena = [inArena, "temporaries in the arena", "#3fb6a8"];
  const layers = [...HELD.map(([key, ...rest]) => [() => measured.bytes[key], ...rest]), arena];
  const describe = (layers) => (step) => [stepTitle(step), ...layers.map(([value, name]) => `${name}: ${bytes(value(step))}`)].join("\n");
  const peak = { index: memory.peak_step, name: `peak: step ${memory.peak_step}`, note: "It is the peak." };
  bars("liveness", "step", steps, layers, describe(layers), { most: memory.total_bytes, peak });
  // Weights can be so much larger that the first chart hides its changes.
  bars("arena", "step", steps, [arena], describe([arena]), { most: measured.bytes.arena, peak });
}

function showTimeline() {
  // Every other step is paler, so that neighbours can be told apart.
  const [strong, pale] = [0, 1].map((isOdd) => PASSES.map(([pass, fill]) =>
    [(step) => (ops[step.op].pass === pass && step.index % 2 === isOdd ? timeOf(step) : 0), pass, fill + (isOdd ? "a0" : "")]));
  const phases = [...strong, ...pale];
  const describe = (step) => `${stepTitle(step)}\n${duration(timeOf(step))}, runs: ${count(step.runs)}`;
  legend("timeline", strong);
  const [tick, unit] = unitFor(measured.nanoseconds / 100);
  const shown = timed(timeOf);
  const lanes = [...(hasLayers ? [layerLane(shown, duration)] : []), stepLane("all", 30, shown, phases, describe)];
  const kinds = timesBy((op) => op.name).slice(0, 6).map((kind) => kind.name);
  for (const name of [...kinds, null]) {
    const own = shown.filter((step) => (name === null ? !kinds.includes(ops[step.op].name) : ops[step.op].name === name));
    const title = name?.length > 8 ? `${name.slice(0, 7)}…` : name ?? "others";
    if (own.length) lanes.push(stepLane(title, 16, own, phases, describe));
  }
  return timeline([...lanes, GAP], measured.nanoseconds, unit, tick);
}

function showTables(timeline) {
  opsTables(["Time", duration], [["Runs", (op) => op.runs, count], ["Fused with", (op) => op.fused?.join(", ") ?? ""]], timeline);
  tableSection("alive", "The largest things in memory at the peak", 6);
  table("alive", memory.alive_at_peak, [
    ["What", (thing) => thing.name], ["Size", (thing) => thing.bytes, bytes], ["Source", (thing) => thing.source],
  ], 1);
}

showFigures();
chartSection("liveness", "Memory by step", 3);
chartSection("arena", "The arena by step", 3);
chartSection("timeline", "Timeline", 6);
showMemory();
showTables(showTimeline());
