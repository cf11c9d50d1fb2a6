// The page of a run that was measured.

const { measured } = profile;

const HELD = [
  ["weights", "weights", "#3b78d8"], ["packed", "packed weights", "#8fb4ee"], ["optimizer_state", "optimiser state", "#a78bda"],
  ["state", "state", "#e8c547"], ["constants", "constants", "#5b6575"], ["inputs_and_outputs", "inputs and outputs", "#f0a63c"],
  ["scratch", "scratch", "#9aa4b2"],
].filter(([key]) => measured.bytes[key]);

const passOf = (op) => (op.backward ? "backward" : op.name === "update" ? "update" : "forward");
const timeOf = (item) => item.nanoseconds ?? 0;
const shareOf = (item) => timeOf(item) / (measured.nanoseconds || 1);
const inArena = (step) => step.live_bytes - memory.always_live_bytes;
const unitFor = (time) => [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => time >= size) ?? [1, "ns"];
const duration = (time) => `${+(time / unitFor(time)[0]).toPrecision(3)} ${unitFor(time)[1]}`;
const PASSES = [["forward", "#e4606d"], ["backward", "#3b78d8"], ["update", "#f0a63c"]]
  .filter(([pass]) => ops.some((op) => passOf(op) === pass));

// The ops in groups, each with its time, from the slowest.
function timesBy(group) {
  const times = new Map();
  for (const op of ops) times.set(group(op), (times.get(group(op)) ?? 0) + timeOf(op));
  return [...times].map(([name, nanoseconds]) => ({ name, nanoseconds })).sort((a, b) => timeOf(b) - timeOf(a));
}

function showFigures() {
  const shares = (groups) => groups.map((group) => `${percent(shareOf(group))} ${group.name}`);
  const [first = "No work", ...others] = shares(timesBy(PASSES.length > 1 ? passOf : (op) => op.name).slice(0, 3));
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
  const describe = (layers) => (index) =>
    [stepTitle(steps[index]), ...layers.map(([value, name]) => `${name}: ${bytes(value(steps[index]))}`)].join("\n");
  bars("liveness", "step", steps, layers, describe(layers), { most: memory.total_bytes });
  // Weights can be so much larger that the first chart hides its changes.
  bars("arena", "step", steps, [arena], describe([arena]), { most: measured.bytes.arena });
}

function showTimeline() {
  // Every other step is paler, so that neighbours can be told apart.
  const odd = new Set(steps.filter((_, index) => index % 2));
  const [strong, pale] = [false, true].map((isOdd) => PASSES.map(([pass, fill]) =>
    [(step) => (passOf(ops[step.op]) === pass && odd.has(step) === isOdd ? timeOf(step) : 0), pass, fill + (isOdd ? "a0" : "")]));
  const phases = [...strong, ...pale];
  const describe = (step) => `${stepTitle(step)}\n${duration(timeOf(step))}, runs: ${count(step.runs)}`;
  legend("timeline-legend", strong);
  const [tick, unit] = unitFor(measured.nanoseconds / 100);
  const lanes = [stepLane("all", 30, steps, phases, describe)];
  const kinds = timesBy((op) => op.name).slice(0, 6).map((kind) => kind.name);
  for (const name of [...kinds, null]) {
    const own = steps.filter((step) => (name === null ? !kinds.includes(ops[step.op].name) : ops[step.op].name === name));
    const title = name?.length > 8 ? `${name.slice(0, 7)}…` : name ?? "others";
    if (own.length) lanes.push(stepLane(title, 16, own, phases, describe));
  }
  return timeline([...lanes, GAP], measured.nanoseconds, unit, tick);
}

function showTables(bringOut) {
  const times = [["Time", timeOf, duration], ["Share", shareOf, percent]];
  const hasLayers = ops.some((op) => op.layer);
  const names = [["Op", opName], ["Source", (op) => op.source], ...(hasLayers ? [["Layer", (op) => op.layer ?? ""]] : [])];
  const rest = [["Runs", (op) => op.runs, count], ["Fused with", (op) => op.fused?.join(", ") ?? ""]];
  opsTable(ops, [...names, ...times, ...rest], names.length, bringOut);
  const groups = [["Op", (op) => op.name], ["Source", (op) => op.source], ["Layer", (op) => op.layer ?? "(in no layer)"]];
  for (const [title, group] of groups.slice(0, hasLayers ? 3 : 2)) {
    const id = `by-${title.toLowerCase()}`;
    tableSection(id, `Time by ${title.toLowerCase()}`, hasLayers ? 2 : 3);
    table(id, timesBy(group), [[title, (row) => row.name], ...times], 1);
  }
  tableSection("alive", "The largest things in memory at the peak", 6);
  table("alive", memory.alive_at_peak, [
    ["What", (thing) => thing.name], ["Source", (thing) => thing.source], ["Size", (thing) => thing.bytes, bytes],
  ], 2);
}

showFigures();
chartSection("liveness", "Memory by step", 3);
chartSection("arena", "The arena by step", 3);
chartSection("timeline", "Timeline", 6, ZOOMING);
showMemory();
showTables(showTimeline());
