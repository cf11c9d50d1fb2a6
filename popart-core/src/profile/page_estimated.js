// The page of the IPU model's estimates.

const { machine, cycles, stages } = profile;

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
const onChipCycles = cycles.total - cycles.host - cycles.remote;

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
  const share = (key) => percent(cycles[key] / (onChipCycles || 1));
  figures(subtitle, [
    [fits ? "Fits" : "Out of memory",
      `${tileName(memory.fullest_tile)} is ${percent(memory.max_tile_bytes / machine.tile_bytes)} full`, fits ? "good" : "bad"],
    [bytes(memory.total_bytes), `on all tiles, ${bytes(memory.always_live_bytes)} always live`],
    [`${count(cycles.total)} cycles`,
      `${count(cycles.total / machine.gigahertz / 1e3)} µs, ${percent(1 - onChipCycles / (cycles.total || 1))} waiting for transfers`],
    [`${share("compute")} compute`, `on the chip; ${share("exchange")} exchange, ${share("sync")} sync`],
  ]);
}

function showMemory() {
  const limits = { most: memory.max_tile_bytes, capacity: machine.tile_bytes };
  bars("tiles", "tile", memory.tiles, MEMORY.map(([key, ...rest]) => [(tile) => tile[key], ...rest]), (index) => {
    const tile = memory.tiles[index];
    return [`${tileName(index)}: ${count(tileBytes(tile))} bytes`, ...MEMORY.map(([key, name]) => `${name}: ${count(tile[key])}`)].join("\n");
  }, { ...limits, gap: machine.ipus > 1 ? machine.tiles_per_ipu : null });
  const floor = memory.always_live_bytes / memory.tiles.length;
  const mean = (step) => step.live_bytes / memory.tiles.length;
  const layers = [
    [() => floor, "always live", "#3b78d8"],
    [(step) => mean(step) - floor, "not always live (average tile)", "#3fb6a8"],
    [(step) => step.max_tile_bytes - mean(step), "more on the fullest tile", "#b5e3dd"],
  ];
  bars("liveness", "step", steps, layers, (index) => {
    const step = steps[index];
    return `${stepTitle(step)}\nall tiles: ${bytes(step.live_bytes)}\nfullest tile: ${count(step.max_tile_bytes)} bytes`;
  }, limits);
}

const stageCount = stages.reduce((most, run) => Math.max(most, run.stage + 1), 1);
const stageColour = (stage) => `hsl(${190 + 130 * stage / stageCount} 50% ${stage % 2 ? 52 : 38}%)`;

function stageLane(ipu) {
  const [height, runs] = [20, stages.filter((run) => run.ipu === ipu)];
  const pipelineEnd = stages.reduce((end, run) => Math.max(end, run.end), 0);
  const draw = (pen, { x, span }, y) => {
    span(BUBBLE, stages[0].start, pipelineEnd, y, height - 2);
    for (const run of runs.filter((run) => x(run.start) < x(run.end))) {
      const [left, right] = [x(run.start), x(run.end)];
      box(pen, stageColour(run.stage), left, y, Math.max(right - left - 1, 0.5), height - 2);
      if (right - left > 12) label(pen, run.micro_batch, (left + right) / 2, y + height / 2, "center", "#fff");
    }
  };
  const describe = (cycle) => {
    const run = runs.find((run) => run.start <= cycle && cycle < run.end);
    if (run) return `stage ${run.stage}, micro-batch ${run.micro_batch}\n${count(run.end - run.start)} cycles`;
    return cycle < pipelineEnd ? "a bubble: this IPU copies or waits" : null;
  };
  return { title: "stages", height, draw, describe };
}

function showTimeline() {
  const [PHASE_HEIGHT, BALANCE_HEIGHT, IO_HEIGHT] = machine.ipus > 2 ? [28, 12, 10] : [66, 30, 16];
  const shown = steps.filter((step) => step.runs > 0);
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
      stepLane(`IPU ${ipu}`, PHASE_HEIGHT, own, phases, describe),
      stepLane("balance", BALANCE_HEIGHT, own, [balance], describe, (step) => step.balance),
      machine.io_tiles && stepLane("IO tiles", IO_HEIGHT, io, phases, describe),
      GAP,
    ].filter(Boolean);
  });
  legend("timeline-legend", [...phases.filter(([length]) => shown.some(length)), balance]);
  const firstRuns = stages.filter((run) => run.micro_batch === 0);
  legend("timeline-legend", firstRuns.map(({ stage }) => [0, `stage ${stage}`, stageColour(stage)]));
  if (stages.length) legend("timeline-legend", [[0, "bubble", BUBBLE]]);
  return timeline(lanes.flat(), cycles.total, "cycle");
}

function showTables(bringOut) {
  const rows = ops.map((op) => ({ ...op, busy: 0, peak: 0 }));
  const allCycles = sum(ops, (op) => op.cycles.total) || 1;
  for (const step of steps) {
    rows[step.op].busy += step.balance * step.cycles.total * step.runs;
    rows[step.op].peak = Math.max(rows[step.op].peak, step.max_tile_bytes);
  }
  opsTable(rows, [
    ["Op", opName], ["Source", (op) => op.source], ["Cycles", (op) => op.cycles.total, count],
    ["Runs", (op) => op.runs, count], ["Share", (op) => op.cycles.total / allCycles, percent],
    ["Compute", (op) => op.cycles.compute, count], ["Exchange", (op) => op.cycles.exchange, count],
    ["Sync", (op) => op.cycles.sync, count], ["Transfer", (op) => op.cycles.host + op.cycles.remote + op.cycles.inter_ipu, count],
    ["Balance", (op) => op.busy / (op.cycles.total || 1), percent], ["Fullest tile", (op) => op.peak, bytes],
    ["Code", (op) => op.code_bytes, bytes],
  ], 2, bringOut);
  tableSection("alive", "Alive at the fullest tile's peak", 4);
  table("alive", memory.alive_at_peak, [
    ["What", (thing) => thing.name], ["Source", (thing) => thing.source],
    ["On this tile", (thing) => thing.tile_bytes, bytes], ["On all", (thing) => thing.bytes, bytes],
  ], 2);
  tableSection("codelets", "Codelets", 2);
  table("codelets", profile.codelets, [
    ["Codelet", (codelet) => codelet.name + (codelet.default_estimate ? " (default estimate)" : "")],
    ["Vertices", (codelet) => codelet.vertices, count], ["Cycles", (codelet) => codelet.cycles, count],
  ], 2);
}

showFigures();
chartSection("tiles", "Memory by tile", 3);
chartSection("liveness", "Liveness by step", 3);
chartSection("timeline", "Timeline and tile balance", 6, ZOOMING);
showMemory();
showTables(showTimeline());
