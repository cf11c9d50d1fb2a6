"use strict";
// The parts that every page is made of. The script for this kind of profile follows, and puts them together.
// Names from the profile reach the page only through `textContent` and canvases, so they stay text.

const byId = (id) => document.getElementById(id);
const [profile, error] = JSON.parse(byId("data").textContent);
const { memory, ops, steps } = profile;

const CELL_CLASSES = { What: "long", Source: "long source", Layer: "long source", Codelet: "long", Share: "number share" };
const MAX_ROWS = 500;
const LEFT = 66;
const BOTTOM = 18;
const GAP = { height: 8 };
const ZOOMING = "drag to zoom in, double-click to zoom out";

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const count = (number) => numbers.format(number);
const percent = (part) => `${(100 * part).toFixed(1)}%`;
const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);
const opName = (op) => op.name + (op.backward ? " (backward)" : "");

function bytes(number) {
  const unit = [10, 20, 30].filter((power) => number >= 2 ** power).length;
  return `${+(number / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][unit]}`;
}

function stepTitle(step) {
  const op = ops[step.op];
  return `step ${steps.indexOf(step)}: ${step.name} of ${opName(op)}\n${op.source}${op.layer ? `\nin ${op.layer}` : ""}`;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Adds a card that is so many sixths of the page wide.
function section(title, sixths, hint = "") {
  const card = add(document.querySelector("main"), "section");
  card.style.setProperty("--sixths", sixths);
  add(add(add(card, "h2"), "span", title), "small", hint);
  return card;
}

function chartSection(id, title, sixths, hint) {
  const card = section(title, sixths, hint);
  add(card, "canvas").id = id;
  add(card, "p", "", "legend").id = `${id}-legend`;
}

function tableSection(id, title, sixths, hint) {
  const card = section(title, sixths, hint);
  add(add(card, "div", "", "scroll"), "table").id = id;
  return card;
}

function legend(id, entries) {
  for (const [, label, fill] of entries) {
    const entry = add(byId(id), "span");
    add(entry, "i").style.background = fill;
    entry.append(label);
  }
}

function figures(subtitle, entries) {
  byId("machine").textContent = subtitle;
  for (const [value, note, className] of entries) {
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

// Stacked bars of bytes, up to `most` or to a `capacity`. Where items share a pixel, the largest is drawn.
function bars(id, noun, items, layers, describe, { most, capacity, gap }) {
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
    const showsCapacity = most > capacity / 4;
    const top = Math.max(most, showsCapacity ? capacity : 1);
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
    const line = showsCapacity ? height - capacity * scale : 14;
    if (showsCapacity) box(pen, colour("--bad"), 0, line, width, 1.5);
    if (capacity) label(pen, `capacity ${bytes(capacity)}${showsCapacity ? "" : " ↑"}`, width, line - 7, "right", colour("--bad"));
    ticks(pen, width, height, noun, 0, items.length || 1, gap);
  };
  chart(id, draw, (x) => items.length ? describe(largestOf(x, Math.min(x + 1 / byId(id).clientWidth, 1))) : null);
  legend(`${id}-legend`, layers);
}

// A lane of the timeline with steps in it. Each of `phases` gives its length in a step, and they follow one another. Those that
// share a pixel are stacked in it, each as high as its part of the pixel and its step's `weight`.
function stepLane(title, height, shown, phases, describe, weight = () => 1) {
  const drawSteps = (pen, { x, width }, bottom, some) => {
    const columns = Array.from({ length: some.length && width }, () => new Float32Array(phases.length));
    for (const step of some) {
      let time = step.start;
      phases.forEach(([length], layer) => {
        const [left, right] = [x(time), x((time += length(step)))];
        for (let pixel = Math.floor(left); pixel < right; pixel++) {
          columns[pixel][layer] += weight(step) * (Math.min(right, pixel + 1) - Math.max(left, pixel));
        }
      });
    }
    columns.forEach((column, pixel) => {
      for (let layer = phases.length - 1, y = bottom; layer >= 0; layer--) {
        const size = column[layer] * (height - 2);
        if (size) box(pen, phases[layer][2], pixel, (y -= size), 1, size);
      }
    });
  };
  const draw = (pen, view, y) => {
    pen.globalAlpha = view.chosen === null ? 1 : 0.15;
    drawSteps(pen, view, y + height - 2, shown);
    pen.globalAlpha = 1;
    drawSteps(pen, view, y + height - 2, shown.filter((step) => step.op === view.chosen));
  };
  const at = (time) => shown.find((step) => step.start <= time && time < step.start + sum(phases, ([length]) => length(step)));
  return { title, height, draw, describe: (time) => at(time) && describe(at(time)) };
}

// A lane has a height, and may have a title, a way to draw itself and something to say of each time. A `tick` of the axis is so
// many units of time. Returns a function that brings out the steps of one op, or with `null` those of all.
function timeline(lanes, total, noun, tick = 1) {
  const loopsHeight = profile.loops.length ? 20 : 0;
  let bottom = loopsHeight;
  const tops = lanes.map((lane) => (bottom += lane.height) - lane.height);
  byId("timeline").style.height = `${bottom + BOTTOM}px`;
  const whole = [0, total || 1];
  let [from, to] = whole;
  let [drag, chosen] = [null, null];

  const draw = (pen, width, height) => {
    const x = (time) => Math.min(Math.max((time - from) / (to - from), 0), 1) * width;
    const span = (fill, start, end, y, size) => box(pen, fill, x(start), y, x(end) - x(start), size);
    for (const loop of profile.loops.toReversed()) {
      span(colour("--rule"), loop.start, loop.end, 2, loopsHeight - 6);
      span(colour("--page"), loop.first_round_end, loop.end, loopsHeight, height - loopsHeight - GAP.height);
      if (x(loop.end) - x(loop.start) > 200) label(pen, `${count(loop.rounds)} rounds; the first is shown`, x(loop.start) + 4, 9, "left");
    }
    lanes.forEach((lane, index) => {
      label(pen, lane.title ?? "", -6, tops[index] + lane.height / 2, "right");
      lane.draw?.(pen, { x, span, width, chosen }, tops[index]);
    });
    if (drag) box(pen, "#8884", drag[0] * width, 0, (drag[1] - drag[0]) * width, height);
    ticks(pen, width, height, noun, from / tick, to / tick);
  };
  const describe = (x, y) => lanes[tops.findLastIndex((top) => top <= y)]?.describe?.(from + x * (to - from));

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
        const cell = add(line, "td", "", CELL_CLASSES[title] ?? (format ? "number" : ""));
        add(cell, "span", format ? format(value(row)) : value(row)).dir = "ltr";
        if (title === "Share") cell.style.setProperty("--part", cell.textContent);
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

// The table of ops, with its filter. A click on a row brings that op out on the timeline.
function opsTable(rows, columns, sortedBy, bringOut) {
  const card = tableSection("ops", "Ops", 6, "click one to find it on the timeline");
  const filter = table("ops", rows, columns, sortedBy, (op) => bringOut(op ? rows.indexOf(op) : null));
  const input = Object.assign(add(card.firstChild, "input"), { id: "filter", type: "search", placeholder: "Filter by name or source" });
  input.ariaLabel = "Filter ops";
  input.addEventListener("input", () => filter(input.value));
}
