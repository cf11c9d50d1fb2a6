// What the charts draw: bars of memory, and the timeline.

const GAP = { height: 8 };

// Stacked bars of bytes, up to `most` or to a `capacity`. Where rows share a pixel, the largest is drawn. The row at
// `peak.index` is marked with `peak.name`, and draws the pointer to it.
function bars(id, noun, rows, layers, describe, { most, capacity, gap, peak }) {
  const items = rows.map((row, start) => ({ row, start, end: start + 1, op: row.op, size: sum(layers, ([value]) => value(row)) }));
  const marked = items[peak.index];
  const inPixel = ({ from, span, width }, x) => {
    const [first, end] = [x, x + 1].map((edge) => Math.floor(from + edge * span / width));
    let best = items[clamp(first, 0, items.length - 1)];
    for (let index = best.start + 1; index < Math.min(end, items.length); index++) {
      if (items[index].size > best.size) best = items[index];
    }
    return best;
  };
  const markAt = (view) => marked && marked.end > view.from && marked.start < view.to ? view.x(marked.start + 0.5) : NaN;
  const pick = (view, x, reach) => {
    const isNarrow = view.width / view.span < 2 * reach;
    return isNarrow && Math.abs(x - markAt(view)) <= reach ? marked : inPixel(view, clamp(Math.floor(x), 0, view.width - 1));
  };
  const draw = (pen, view) => {
    const { width, height } = view;
    // The capacity would flatten the bars of a program that is far below it.
    const showsCapacity = most > capacity / 4;
    const top = Math.max(most, showsCapacity ? capacity : 1);
    const scale = (height - 32) / top;
    for (const level of [0, top / 2, top]) {
      box(pen, colour("--rule"), 0, height - level * scale, width, 1);
      label(pen, bytes(level), -6, height - level * scale, "right");
    }
    for (let x = 0; x < width && items.length; x++) {
      const { row } = inPixel(view, x);
      let y = height;
      for (const [value, , fill] of layers) box(pen, fill, x, (y -= value(row) * scale), 1, value(row) * scale);
    }
    const [line, x] = [showsCapacity ? height - capacity * scale : 32, markAt(view)];
    if (showsCapacity) box(pen, colour("--bad"), 0, line, width, 1.5);
    const [side, align] = x > width / 2 ? [0, "left"] : [width, "right"];
    if (capacity) label(pen, `capacity ${bytes(capacity)}${showsCapacity ? "" : " ↑"}`, side, line - 7, align, colour("--bad"));
    if (Number.isNaN(x)) return;
    box(pen, colour("--text"), clamp(Math.floor(x), 0, width - 1), 14, 1, height - marked.size * scale - 14);
    const half = pen.measureText(peak.name).width / 2;
    label(pen, peak.name, clamp(x, half - 20, width - half), 7, "center", colour("--text"));
    label(pen, "▼", clamp(x, 0, width - 4), 18, "center", colour("--text"));
  };
  const text = (item) => describe(item.row) + (item === marked ? `\n${peak.note}` : "");
  const lane = { top: 24, height: byId(id).clientHeight - BOTTOM - 24, items, pick, first: marked, describe: text };
  new Chart(id, { total: items.length, lanes: [lane], draw, noun, gap });
  legend(id, layers);
}

// Gives each step that runs its `end` on the timeline, and returns those in order.
function timed(length) {
  const shown = steps.filter((step) => step.runs > 0);
  shown.forEach((step) => (step.end = step.start + length(step)));
  return shown.sort((a, b) => a.start - b.start);
}

// A lane of the timeline with steps in it. Each of `phases` gives its length in a step, and they follow one another. Those that
// share a pixel are stacked in it, each as high as its part of the pixel and its step's `weight`.
function stepLane(title, height, items, phases, describe, weight) {
  const drawSteps = (pen, { x, width }, bottom, some) => {
    const sizes = new Float32Array(Math.ceil(width) * phases.length);
    for (const step of some) {
      let time = step.start;
      phases.forEach(([length], phase) => {
        const [left, right] = [x(time), x((time += length(step)))];
        for (let pixel = Math.floor(left); pixel < right; pixel++) {
          sizes[pixel * phases.length + phase] += (weight?.(step) ?? 1) * (Math.min(right, pixel + 1) - Math.max(left, pixel));
        }
      });
    }
    for (let pixel = 0; pixel < width; pixel++) {
      for (let phase = phases.length - 1, y = bottom; phase >= 0; phase--) {
        const size = Math.min(sizes[pixel * phases.length + phase], 1) * (height - 2);
        if (size) box(pen, phases[phase][2], pixel, (y -= size), 1, size);
      }
    }
  };
  const draw = (pen, view, y, chosen) => {
    const visible = items.filter((step) => step.end >= view.from && step.start <= view.to);
    const own = visible.filter((step) => chosen?.has(step.op));
    pen.globalAlpha = chosen ? 0.2 : 1;
    drawSteps(pen, view, y + height - 2, visible);
    pen.globalAlpha = 1;
    if (own.length) drawSteps(pen, view, y + height - 2, own);
    // A step may be far thinner than a pixel, so those that are brought out are underlined too.
    const fill = colour("--text");
    for (const { start, end } of weight ? [] : own) {
      const left = Math.min(view.x(start), view.width - 2);
      box(pen, fill, left, y + height - 4, Math.max(view.x(end) - left, 2), 3);
    }
  };
  return { title, height, items, draw, describe };
}

// A lane of boxes, each with its `fill` and as many of the last parts of its `name` as there is room for.
function boxLane(title, height, items, describe) {
  const draw = (pen, { x }, y) => {
    for (const item of items) {
      const [left, right] = [x(item.start), x(item.end)];
      if (left < right) box(pen, item.fill, left, y, right - left - (right - left > 3), height - 2);
      const endings = right - left > 8 ? item.name.split(".").map((_, at, parts) => parts.slice(at).join(".")) : [];
      const name = endings.find((text) => pen.measureText(text).width + 2 < right - left);
      if (name) label(pen, name, (left + right) / 2, y + height / 2, "center", "#fff");
    }
  };
  return { title, height, items, draw, describe };
}

// The layers that some steps go through.
function layerLane(own, duration) {
  const items = [];
  for (const { op, start, end } of own.filter((step) => ops[step.op].layer)) {
    const [name, last] = [ops[op].block, items.at(-1)];
    if (last?.name === name && start - last.end < last.end - last.start) last.end = Math.max(last.end, end);
    else items.push({ name, start, end, fill: items.length % 2 ? "#5b6575" : "#74809a" });
  }
  return boxLane("layers", 16, items, (item) => `${item.name}\n${duration(item.end - item.start)}`);
}

// A lane has a height, and may have a title, a way to draw itself and what a chart's lanes have. The result can `bringOut`
// the steps of a set of ops, or with `null` those of all, and `reveal` one op's.
function timeline(lanes, total, noun, tick) {
  const loopsHeight = profile.loops.length ? 20 : 0;
  let [bottom, chosen] = [loopsHeight, null];
  lanes = lanes.map((lane) => ({ ...lane, top: (bottom += lane.height) - lane.height }));
  byId("timeline").style.height = `${bottom + BOTTOM}px`;

  const draw = (pen, view) => {
    const { x, height } = view;
    const [rule, page] = [colour("--rule"), colour("--page")];
    for (const loop of profile.loops.toReversed()) {
      box(pen, rule, x(loop.start), 2, x(loop.end) - x(loop.start), loopsHeight - 6);
      box(pen, page, x(loop.first_round_end), loopsHeight, x(loop.end) - x(loop.first_round_end), height - loopsHeight - GAP.height);
      if (x(loop.end) - x(loop.start) > 180) label(pen, `${count(loop.rounds)} rounds; the first is shown`, x(loop.start) + 4, 9, "left");
    }
    for (const lane of lanes) {
      label(pen, lane.title ?? "", -6, lane.top + lane.height / 2, "right");
      lane.draw?.(pen, view, lane.top, chosen);
    }
  };
  // The keyboard starts among the steps.
  const main = lanes.find((lane) => lane.items?.[0]?.op !== undefined);
  if (main) main.first = main.items[0];
  const chart = new Chart("timeline", { total, lanes, draw, noun, tick });

  const reveal = (op) => {
    const own = chart.lanes.flatMap((lane) => lane.items.filter((item) => item.op === op).map((item) => ({ item, lane })));
    const longest = (length) => own.reduce((best, it) => (length(it.item) > length(best.item) ? it : best));
    const pixels = ({ start, end }) => chart.x(end) - chart.x(start);
    chart.canvas.closest("section").scrollIntoView({ block: "nearest" });
    if (!own.length) return chart.select(null, `${opName(ops[op])} at ${ops[op].source} takes no time.`);
    let found = longest(pixels);
    if (!(pixels(found.item) >= VISIBLE)) {
      found = longest(({ start, end }) => end - start);
      const { start, end } = found.item;
      chart.zoomTo(start - 8 * (end - start), end + 8 * (end - start));
    }
    chart.select(found);
  };
  const bringOut = (some) => {
    chosen = some;
    chart.select(null);
  };
  return { bringOut, reveal };
}
