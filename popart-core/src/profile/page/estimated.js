// The page of the IPU model's estimates.

const { machine, cycles } = profile;
const [tiles, stages] = [memory.tiles, profile.stages].map(rowsOf);

const MEMORY = [
  ["stack", "stack", "#9aa4b2"], ["code", "code", "#5b6575"], ["vertex_state", "vertex state", "#a78bda"],
  ["variables", "variables", "#3b78d8"], ["temporaries", "temporaries", "#3fb6a8"],
  ["exchange_buffers", "exchange buffers", "#f0a63c"],
];
const PHASES = [
  ["sync", "sync", "#e8c547"], ["host", "host", "#9aa4b2"], ["remote", "remote", "#a78bda"],
  ["inter_ipu", "inter-IPU", "#3fb6a8"], ["exchange", "exchange", "#3b78d8"], ["compute", "compute", "#e4606d"],
];
const BALANCE = "#7fb77e";
const BUBBLE = "#d1242f22";

const tileBytes = (tile) => sum(MEMORY, ([key]) => tile[key]);
const duration = (time) => `${count(time)} cycles`;

function tileName(index) {
  const tile = `tile ${index % machine.tiles_per_ipu}`;
  return machine.ipus === 1 ? tile : `${tile} of IPU ${Math.floor(index / machine.tiles_per_ipu)}`;
}

function showFigures() {
  const io = machine.io_tiles ? `, ${machine.io_tiles} of them for IO` : "";
  const guess = profile.guesses_control_flow ? " Loops on data count once, and the slower branch is taken." : "";
  const subtitle = `${machine.ipus} × ${machine.chip} at ${machine.gigahertz} GHz with ` +
    `${count(machine.tiles_per_ipu)} tiles of ${bytes(machine.tile_bytes)}${io}. All figures are estimates.${guess}`;
  const fits = !error;
  if (error) add(Object.assign(section("Why it doesn't fit", 6), { id: "error" }), "pre", error);
  const phases = PHASES.filter(([key]) => cycles[key]).sort(([a], [b]) => cycles[b] - cycles[a]);
  const [first = "No work", ...others] = phases.map(([key, name]) => `${percent(cycles[key] / cycles.total)} ${name}`);
  figures(subtitle, [
    [fits ? "Fits" : "Out of memory",
      `${tileName(memory.fullest_tile)} is ${percent(memory.max_tile_bytes / machine.tile_bytes)} full`, fits ? "good" : "bad"],
    [bytes(memory.total_bytes), `on all tiles, ${bytes(memory.always_live_bytes)} always live`],
    [duration(cycles.total), `${count(cycles.total / machine.gigahertz / 1e3)} µs, in ${count(steps.length)} steps of ${count(ops.length)} ops`],
    [first, others.join(", ")],
  ]);
}

function showChoices() {
  const card = Object.assign(section("Chosen by auto_fit", 6, "write these into the source for the same program with no search"), { id: "choices" });
  const code = add(card, "pre", choices.join("\n"));
  const copy = button(card.firstChild, "Copy", async () => {
    // Where the page may not write to the clipboard, the text is at least selected.
    getSelection().selectAllChildren(code);
    await navigator.clipboard?.writeText(code.textContent).then(() => (copy.textContent = "Copied"), () => {});
  });
}

function showMemory() {
  const limits = { most: memory.max_tile_bytes, capacity: machine.tile_bytes };
  const fullest = tileName(memory.fullest_tile);
  const describeTile = (tile) =>
    [`${tileName(tile.index)}: ${count(tileBytes(tile))} bytes`, ...MEMORY.map(([key, name]) => `${name}: ${count(tile[key])}`)].join("\n");
  bars("tiles", "tile", tiles, MEMORY.map(([key, ...rest]) => [(tile) => tile[key], ...rest]), describeTile, {
    ...limits,
    gap: machine.ipus > 1 ? machine.tiles_per_ipu : null,
    peak: { index: memory.fullest_tile, name: `fullest: ${fullest}`, note: "It is the fullest tile." },
  });
  const floor = memory.always_live_bytes / tiles.length;
  const mean = (step) => step.live_bytes / tiles.length;
  const layers = [
    [() => floor, "always live", "#3b78d8"],
    [(step) => mean(step) - floor, "not always live (average tile)", "#3fb6a8"],
    [(step) => step.max_tile_bytes - mean(step), "more on the fullest tile", "#b5e3dd"],
  ];
  const describeStep = (step) => `${stepTitle(step)}\nall tiles: ${bytes(step.live_bytes)}\nfullest tile: ${count(step.max_tile_bytes)} bytes`;
  const peak = { index: memory.peak_step, name: `peak: step ${memory.peak_step}`, note: `It is the peak of ${fullest}.` };
  bars("liveness", "step", steps, layers, describeStep, { ...limits, peak });
}

const stageCount = stages.reduce((most, run) => Math.max(most, run.stage + 1), 1);
const stageColour = (stage) => `hsl(${190 + 130 * stage / stageCount} 50% ${stage % 2 ? 52 : 38}%)`;

// A chip's stages, and the bubbles between them.
function stageLane(ipu) {
  const [items, last] = [[], stages.reduce((end, run) => Math.max(end, run.end), 0)];
  const waitUntil = (end) => {
    const start = items.at(-1)?.end ?? stages[0].start;
    if (start < end) items.push({ start, end, name: "", fill: BUBBLE });
  };
  for (const run of stages.filter((run) => run.ipu === ipu).sort((a, b) => a.start - b.start)) {
    waitUntil(run.start);
    items.push({ ...run, name: String(run.micro_batch), fill: stageColour(run.stage) });
  }
  waitUntil(last);
  const title = (item) => (item.name ? `stage ${item.stage}, micro-batch ${item.name}` : "a bubble: this IPU copies or waits");
  return boxLane("stages", 20, items, (item) => `${title(item)}\n${duration(item.end - item.start)}`);
}

function showTimeline() {
  const [PHASE_HEIGHT, BALANCE_HEIGHT, IO_HEIGHT] = machine.ipus > 2 ? [24, 10, 10] : [56, 24, 16];
  const shown = timed((step) => step.cycles.total);
  const phases = PHASES.map(([key, ...rest]) => [(step) => step.cycles[key], ...rest]);
  const balance = [(step) => step.cycles.total, "tile balance", BALANCE];
  const describe = (step) => [
    stepTitle(step),
    ...phases.filter(([length]) => length(step)).map(([length, name]) => `${name}: ${count(length(step))}`),
    `${count(step.tiles)} tiles, balance ${percent(step.balance)}, runs: ${count(step.runs)}`,
  ].join("\n");
  const lanes = Array.from({ length: machine.ipus }, (_, ipu) => {
    const [own, io] = [false, true].map((isIo) => shown.filter((step) => step.ipu === ipu && step.on_io_tiles === isIo));
    return [
      stages.length && stageLane(ipu),
      hasLayers && layerLane(own, duration),
      stepLane(`IPU ${ipu}`, PHASE_HEIGHT, own, phases, describe),
      stepLane("balance", BALANCE_HEIGHT, own, [balance], describe, (step) => step.balance),
      machine.io_tiles && stepLane("IO tiles", IO_HEIGHT, io, phases, describe),
      GAP,
    ].filter(Boolean);
  });
  legend("timeline", [...phases.filter(([length]) => shown.some(length)), balance]);
  const firstRuns = stages.filter((run) => run.micro_batch === 0);
  legend("timeline", firstRuns.map(({ stage }) => [0, `stage ${stage}`, stageColour(stage)]));
  if (stages.length) legend("timeline", [[0, "bubble", BUBBLE]]);
  return timeline(lanes.flat(), cycles.total, "cycle");
}

function showTables(timeline) {
  const [balanced, peaks] = [0, 0].map(() => new Float64Array(ops.length));
  for (const step of steps) {
    balanced[step.op] += step.balance * step.cycles.total * step.runs;
    peaks[step.op] = Math.max(peaks[step.op], step.max_tile_bytes);
  }
  opsTables(["Cycles", count], [
    ["Runs", (op) => op.runs, count], ["Compute", (op) => op.cycles.compute, count], ["Exchange", (op) => op.cycles.exchange, count],
    ["Sync", (op) => op.cycles.sync, count], ["Transfer", (op) => op.cycles.host + op.cycles.remote + op.cycles.inter_ipu, count],
    ["Balance", (op) => balanced[op.index] / (op.cycles.total || 1), percent], ["Fullest tile", (op) => peaks[op.index], bytes],
    ["Code", (op) => op.code_bytes, bytes],
  ], timeline);
  const notes = [
    `A share is of the run's ${duration(cycles.total)}${machine.ipus > 1 ? ` on each of ${machine.ipus} IPUs` : ""}.`,
    machine.io_tiles && "IO tiles work meanwhile, so their transfers have none.",
    idle.busy && `For ${percent(shareOf(idle))} of the time ${machine.ipus > 1 ? "an" : "the"} IPU is idle.`,
  ];
  add(byId("ops").closest("section"), "small", notes.filter(Boolean).join(" ")).id = "base";
  tableSection("alive", "Alive at the fullest tile's peak", 4);
  table("alive", memory.alive_at_peak, [
    ["What", (thing) => thing.name], ["On this tile", (thing) => thing.tile_bytes, bytes],
    ["On all", (thing) => thing.bytes, bytes], ["Source", (thing) => thing.source],
  ], 1);
  tableSection("codelets", "Codelets", 2);
  table("codelets", profile.codelets, [
    ["Codelet", (codelet) => codelet.name + (codelet.default_estimate ? " (default estimate)" : "")],
    ["Vertices", (codelet) => codelet.vertices, count], ["Cycles", (codelet) => codelet.cycles, count],
  ], 2);
}

showFigures();
if (choices.length) showChoices();
chartSection("tiles", "Memory by tile", 3);
chartSection("liveness", "Liveness by step", 3);
chartSection("timeline", "Timeline and tile balance", 6);
showMemory();
showTables(showTimeline());
