"use strict";
// Names from the profile reach the page only through `textContent` and canvases, so they stay text.

const byId = (id) => document.getElementById(id);
const [profile, error] = JSON.parse(byId("data").textContent);
const { machine, memory, cycles, ops, steps, stages } = profile;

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
const CELL_CLASSES = { What: "long", Source: "long source", Codelet: "long" };
const MAX_ROWS = 500;
const LEFT = 66;
const BOTTOM = 18;

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const count = (number) => numbers.format(number);
const percent = (part) => `${(100 * part).toFixed(1)}%`;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
const opName = (op) => op.name + (op.backward ? " (backward)" : "");
const tileBytes = (tile) => sum(MEMORY, ([key]) => tile[key]);
const onChipCycles = cycles.total - cycles.host - cycles.remote;

function bytes(number) {
  const unit = number < 2 ** 10 ? 0 : number < 2 ** 20 ? 1 : 2;
  return `${+(number / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB"][unit]}`;
}

function tileName(index) {
  const tile = `tile ${index % machine.tiles_per_ipu}`;
  return machine.ipus === 1 ? tile : `${tile} of IPU ${Math.floor(index / machine.tiles_per_ipu)}`;
}

function stepTitle(step) {
  const op = ops[step.op];
  return `step ${steps.indexOf(step)}: ${step.name} of ${opName(op)}\n${op.source}`;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function legend(id, entries) {
  for (const [, label, fill] of entries) {
    const entry = add(byId(id), "span");
    add(entry, "i").style.background = fill;
    entry.append(label);
  }
}

function showFigures() {
  const io = machine.io_tiles ? `, ${machine.io_tiles} of them for IO` : "";
  const guess = profile.guesses_control_flow ? " Loops on data count once, and the slower branch is taken." : "";
  byId("machine").textContent = `${machine.ipus} × ${machine.chip} at ${machine.gigahertz} GHz with ` +
    `${count(machine.tiles_per_ipu)} tiles of ${bytes(machine.tile_bytes)}${io}. All figures are estimates.${guess}`;
  const fits = !error;
  byId("error").hidden = fits;
  byId("error").lastChild.textContent = error;
  const share = (key) => percent(cycles[key] / (onChipCycles || 1));
  for (const [value, note, className] of [
    [fits ? "Fits" : "Out of memory",
      `${tileName(memory.fullest_tile)} is ${percent(memory.max_tile_bytes / machine.tile_bytes)} full`, fits ? "good" : "bad"],
    [bytes(memory.total_bytes), `on all tiles, ${bytes(memory.always_live_bytes)} always live`],
    [`${count(cycles.total)} cycles`,
      `${count(cycles.total / machine.gigahertz / 1e3)} µs, ${percent(1 - onChipCycles / (cycles.total || 1))} waiting for transfers`],
    [`${share("compute")} compute`, `on the chip; ${share("exchange")} exchange, ${share("sync")} sync`],
  ]) {
    const figure = add(byId("figures"), "div", "", className);
    add(figure, "b", value);
    add(figure, "span", note);
  }
}

// Calls `draw` whenever the canvas changes size, and shows what `describe` says of the point under the pointer.
function chart(id, draw, describe) {
  const canvas = byId(id);
  const tip = byId("tip");
  const width = () => canvas.clientWidth - LEFT;
  const paint = () => {
    const pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => size * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(LEFT, 0);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    draw(pen, width(), canvas.clientHeight - BOTTOM);
  };
  const across = (event) => Math.min(Math.max((event.offsetX - LEFT) / width(), 0), 0.999999);
  canvas.addEventListener("pointermove", (event) => {
    tip.textContent = describe(across(event), event.offsetY) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  addEventListener("resize", paint);
  paint();
  return { canvas, paint, across };
}

function label(pen, text, x, y, align, fill = colour("--faint")) {
  Object.assign(pen, { fillStyle: fill, textAlign: align });
  pen.fillText(text, x, y);
}

function box(pen, fill, x, y, width, height) {
  pen.fillStyle = fill;
  pen.fillRect(x, y, width, height);
}

// Marks the multiples of `gap` on an axis, which by default is a round number.
function ticks(pen, width, height, noun, from, to, gap) {
  const least = Math.max((to - from) * (20 + 8 * count(to).length) / width, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  gap = gap ? gap * Math.ceil(least / gap) : [1, 2, 5, 10].map((digit) => digit * power).find((round) => round >= least);
  label(pen, noun, -6, height + 11, "right");
  for (let value = Math.ceil(from / gap) * gap; value < to - least / 2; value += gap) {
    const x = (value - from) / (to - from) * width;
    box(pen, colour("--faint"), Math.round(x), height, 1, 4);
    label(pen, count(value), x + (x < 30 ? 3 : 0), height + 11, x < 30 ? "left" : "center");
  }
}

// Stacked bars of a tile's bytes, against its capacity. Where items share a pixel, the largest is drawn.
function bars(id, noun, items, layers, describe, gap) {
  const total = (item) => sum(layers, ([value]) => value(item));
  const largestOf = (from, to) => {
    let best = Math.floor(from * items.length);
    for (let index = best + 1; index < Math.floor(to * items.length); index++) {
      if (total(items[index]) > total(items[best])) best = index;
    }
    return best;
  };
  const draw = (pen, width, height) => {
    // The capacity would flatten the bars of a program that is far below it.
    const showsCapacity = memory.max_tile_bytes > machine.tile_bytes / 4;
    const top = Math.max(memory.max_tile_bytes, showsCapacity ? machine.tile_bytes : 0);
    const scale = (height - 16) / top;
    for (const level of [0, top / 2, top]) {
      box(pen, colour("--rule"), 0, height - level * scale, width, 1);
      label(pen, bytes(level), -6, height - level * scale, "right");
    }
    for (let x = 0; x < width && items.length; x++) {
      const item = items[largestOf(x / width, (x + 1) / width)];
      let y = height;
      for (const [value, , fill] of layers) box(pen, fill, x, (y -= value(item) * scale), 1, value(item) * scale);
    }
    const line = showsCapacity ? height - machine.tile_bytes * scale : 14;
    if (showsCapacity) box(pen, colour("--bad"), 0, line, width, 1.5);
    label(pen, `capacity ${bytes(machine.tile_bytes)}${showsCapacity ? "" : " ↑"}`, width, line - 7, "right", colour("--bad"));
    ticks(pen, width, height, noun, 0, items.length || 1, gap);
  };
  chart(id, draw, (x) => items.length ? describe(largestOf(x, Math.min(x + 1 / byId(id).clientWidth, 1))) : null);
  legend(`${id}-legend`, layers);
}

function showMemory() {
  bars("tiles", "tile", memory.tiles, MEMORY.map(([key, ...rest]) => [(tile) => tile[key], ...rest]), (index) => {
    const tile = memory.tiles[index];
    return [`${tileName(index)}: ${count(tileBytes(tile))} bytes`, ...MEMORY.map(([key, name]) => `${name}: ${count(tile[key])}`)].join("\n");
  }, machine.ipus > 1 ? machine.tiles_per_ipu : null);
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
  });
}

// For each pixel across a span of cycles, the part of it that these steps fill with each phase, and last their balance.
function columnsOf(steps, from, to, width) {
  const columns = Array.from({ length: width }, () => new Float32Array(PHASES.length + 1));
  const x = (cycle) => (cycle - from) / (to - from) * width;
  const fill = (layer, start, end, weight) => {
    for (let pixel = Math.max(Math.floor(x(start)), 0); pixel < Math.min(x(end), width); pixel++) {
      columns[pixel][layer] += weight * (Math.min(x(end), pixel + 1) - Math.max(x(start), pixel));
    }
  };
  for (const step of steps) {
    let start = step.start;
    PHASES.forEach(([key], layer) => fill(layer, start, (start += step.cycles[key]), 1));
    fill(PHASES.length, step.start, start, step.balance);
  }
  return columns;
}

// Returns a function that brings out the steps of one op, or with `null` those of all.
function showTimeline() {
  const [PHASE_HEIGHT, BALANCE_HEIGHT, IO_HEIGHT, GAP] = machine.ipus > 2 ? [26, 12, 10, 8] : [64, 30, 16, 8];
  const loopsHeight = profile.loops.length ? 20 : 0;
  const stagesHeight = stages.length ? 20 : 0;
  const rowHeight = stagesHeight + PHASE_HEIGHT + BALANCE_HEIGHT + (machine.io_tiles ? IO_HEIGHT : 0) + GAP;
  byId("timeline").style.height = `${loopsHeight + machine.ipus * rowHeight + BOTTOM}px`;
  const top = (ipu) => loopsHeight + ipu * rowHeight + stagesHeight;
  const stageCount = stages.reduce((most, run) => Math.max(most, run.stage + 1), 1);
  const stageColour = (stage) => `hsl(${190 + 130 * stage / stageCount} 50% ${stage % 2 ? 52 : 38}%)`;
  const pipelineEnd = stages.reduce((end, run) => Math.max(end, run.end), 0);
  const shown = steps.filter((step) => step.runs > 0);
  const whole = [0, cycles.total || 1];
  let [from, to] = whole;
  let [drag, chosen] = [null, null];

  // Phases that share a pixel are stacked in it.
  const drawSteps = (pen, width, steps) => {
    for (let ipu = 0; ipu < machine.ipus; ipu++) {
      const base = top(ipu) + PHASE_HEIGHT + BALANCE_HEIGHT;
      for (const [isIo, bottom, size] of [[false, top(ipu) + PHASE_HEIGHT, PHASE_HEIGHT], [true, base + IO_HEIGHT, IO_HEIGHT - 2]]) {
        const own = steps.filter((step) => step.ipu === ipu && step.on_io_tiles === isIo);
        columnsOf(own, from, to, own.length && width).forEach((column, x) => {
          let y = bottom;
          for (let layer = PHASES.length - 1; layer >= 0; layer--) {
            if (column[layer]) box(pen, PHASES[layer][2], x, (y -= column[layer] * size), 1, column[layer] * size);
          }
          if (!isIo) box(pen, BALANCE, x, base, 1, -column[PHASES.length] * (BALANCE_HEIGHT - 2));
        });
      }
    }
  };

  const draw = (pen, width, height) => {
    const x = (cycle) => Math.min(Math.max((cycle - from) / (to - from), 0), 1) * width;
    const span = (fill, start, end, y, size) => box(pen, fill, x(start), y, x(end) - x(start), size);
    for (const loop of profile.loops.toReversed()) {
      span(colour("--rule"), loop.start, loop.end, 2, loopsHeight - 6);
      span(colour("--page"), loop.first_round_end, loop.end, loopsHeight, height - loopsHeight - GAP);
      if (x(loop.end) - x(loop.start) > 200) label(pen, `${count(loop.rounds)} rounds; the first is shown`, x(loop.start) + 4, 9, "left");
    }
    for (let ipu = 0; ipu < machine.ipus; ipu++) {
      const y = top(ipu);
      if (stages.length) {
        label(pen, "stages", -6, y - stagesHeight / 2, "right");
        span(BUBBLE, stages[0].start, pipelineEnd, y - stagesHeight, stagesHeight - 2);
      }
      label(pen, `IPU ${ipu}`, -6, y + PHASE_HEIGHT / 2, "right");
      label(pen, "balance", -6, y + PHASE_HEIGHT + BALANCE_HEIGHT / 2, "right");
      if (machine.io_tiles) label(pen, "IO tiles", -6, y + PHASE_HEIGHT + BALANCE_HEIGHT + IO_HEIGHT / 2, "right");
    }
    for (const run of stages.filter((run) => run.start < to && run.end > from)) {
      const [y, left, right] = [top(run.ipu) - stagesHeight, x(run.start), x(run.end)];
      box(pen, stageColour(run.stage), left, y, Math.max(right - left - 1, 0.5), stagesHeight - 2);
      if (right - left > 12) label(pen, run.micro_batch, (left + right) / 2, y + stagesHeight / 2, "center", "#fff");
    }
    pen.globalAlpha = chosen === null ? 1 : 0.15;
    drawSteps(pen, width, shown);
    pen.globalAlpha = 1;
    drawSteps(pen, width, shown.filter((step) => step.op === chosen));
    if (drag) box(pen, "#8884", drag[0] * width, 0, (drag[1] - drag[0]) * width, height);
    ticks(pen, width, height, "cycle", from, to);
  };
  const describe = (x, y) => {
    const cycle = from + x * (to - from);
    const ipu = Math.floor((y - loopsHeight) / rowHeight);
    if (stages.length && y < top(ipu)) {
      const run = stages.find((run) => run.ipu === ipu && run.start <= cycle && cycle < run.end);
      if (run) return `stage ${run.stage}, micro-batch ${run.micro_batch}\n${count(run.end - run.start)} cycles`;
      return cycle < pipelineEnd ? "a bubble: this IPU copies or waits" : null;
    }
    const isIo = machine.io_tiles > 0 && y - top(ipu) > PHASE_HEIGHT + BALANCE_HEIGHT;
    const step = shown.find((step) =>
      step.ipu === ipu && step.on_io_tiles === isIo && step.start <= cycle && cycle < step.start + step.cycles.total);
    if (!step) return null;
    const phases = PHASES.filter(([key]) => step.cycles[key]).map(([key, name]) => `${name}: ${count(step.cycles[key])}`);
    return [stepTitle(step), ...phases, `${count(step.tiles)} tiles, balance ${percent(step.balance)}, runs: ${count(step.runs)}`].join("\n");
  };

  const { canvas, paint, across } = chart("timeline", draw, describe);
  const on = (type, change) => canvas.addEventListener(type, (event) => (change(event), paint()));
  on("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    drag = [across(event), across(event)];
  });
  canvas.addEventListener("pointermove", (event) => drag && ((drag[1] = across(event)), paint()));
  on("pointerup", () => {
    const [low, high] = (drag ?? [0, 0]).sort((a, b) => a - b).map((part) => from + part * (to - from));
    if (high - low > Math.max((to - from) / 500, 8)) [from, to] = [low, high];
    drag = null;
  });
  on("dblclick", () => ([from, to] = whole));
  legend("timeline-legend", [...PHASES.filter(([key]) => shown.some((step) => step.cycles[key])), [0, "tile balance", BALANCE]]);
  const firstRuns = stages.filter((run) => run.micro_batch === 0);
  legend("timeline-legend", firstRuns.map(({ stage }) => [0, `stage ${stage}`, stageColour(stage)]));
  if (stages.length) legend("timeline-legend", [[0, "bubble", BUBBLE]]);
  return (op) => ((chosen = op), paint());
}

// A column is a title, a row's value, and for numbers how to write it. `choose` is told of the row that is clicked, and of
// `null` at a second click. Returns a function that filters the rows.
function table(id, rows, columns, sortedBy, choose) {
  let [descending, wanted, chosen] = [true, "", null];
  const header = add(add(byId(id), "thead"), "tr");
  const body = add(byId(id), "tbody");
  const fill = () => {
    const value = columns[sortedBy][1];
    const order = (a, b) => (value(a) > value(b)) - (value(a) < value(b));
    const matches = (row) => columns.some(([, text, format]) => !format && text(row).toLowerCase().includes(wanted));
    const kept = rows.filter(matches).sort((a, b) => (descending ? order(b, a) : order(a, b)));
    [...header.cells].forEach((cell, index) => (cell.ariaSort = index !== sortedBy ? "none" : descending ? "descending" : "ascending"));
    body.replaceChildren();
    for (const row of kept.slice(0, MAX_ROWS)) {
      const line = add(body, "tr");
      for (const [title, value, format] of columns) {
        const cell = add(line, "td", "", format ? "number" : CELL_CLASSES[title]);
        add(cell, "span", format ? format(value(row)) : value(row)).dir = "ltr";
        if (format === percent) cell.style.setProperty("--part", cell.textContent);
        if (!format) cell.title = cell.textContent;
      }
      line.ariaSelected = row === chosen;
      if (choose) line.addEventListener("click", () => (choose((chosen = row === chosen ? null : row)), fill()));
    }
    if (kept.length > MAX_ROWS) add(add(body, "tr"), "td", `and ${count(kept.length - MAX_ROWS)} more`).colSpan = columns.length;
  };
  columns.forEach(([title, , format], index) => add(header, "th", title, format ? "number" : "").addEventListener("click", () => {
    [descending, sortedBy] = [index === sortedBy ? !descending : Boolean(format), index];
    fill();
  }));
  fill();
  return (text) => ((wanted = text.toLowerCase()), fill());
}

function showTables(bringOut) {
  const rows = ops.map((op, index) => ({ ...op, index, busy: 0, peak: 0 }));
  const allCycles = sum(ops, (op) => op.cycles.total) || 1;
  for (const step of steps) {
    rows[step.op].busy += step.balance * step.cycles.total * step.runs;
    rows[step.op].peak = Math.max(rows[step.op].peak, step.max_tile_bytes);
  }
  const filter = table("ops", rows, [
    ["Op", opName], ["Source", (op) => op.source], ["Cycles", (op) => op.cycles.total, count],
    ["Runs", (op) => op.runs, count], ["Share", (op) => op.cycles.total / allCycles, percent],
    ["Compute", (op) => op.cycles.compute, count], ["Exchange", (op) => op.cycles.exchange, count],
    ["Sync", (op) => op.cycles.sync, count], ["Transfer", (op) => op.cycles.host + op.cycles.remote + op.cycles.inter_ipu, count],
    ["Balance", (op) => op.busy / (op.cycles.total || 1), percent], ["Fullest tile", (op) => op.peak, bytes],
    ["Code", (op) => op.code_bytes, bytes],
  ], 2, (op) => bringOut(op?.index ?? null));
  byId("filter").addEventListener("input", (event) => filter(event.target.value));
  table("alive", memory.alive_at_peak, [
    ["What", (thing) => thing.name], ["Source", (thing) => thing.source],
    ["On this tile", (thing) => thing.tile_bytes, bytes], ["On all", (thing) => thing.bytes, bytes],
  ], 2);
  table("codelets", profile.codelets, [
    ["Codelet", (codelet) => codelet.name + (codelet.default_estimate ? " (default estimate)" : "")],
    ["Vertices", (codelet) => codelet.vertices, count], ["Cycles", (codelet) => codelet.cycles, count],
  ], 2);
}

showFigures();
showMemory();
showTables(showTimeline());
