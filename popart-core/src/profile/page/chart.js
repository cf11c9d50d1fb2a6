// A canvas with an axis, which the mouse, the keyboard and touch can zoom, pan and select in.

const LEFT = 66;
const BOTTOM = 18;
// How many pixels the pointer may be off, and must move to drag.
const REACH = { mouse: 5, touch: 14 };
// An item that is narrower is hard to see.
const VISIBLE = 4;
const HELP = "Drag, pinch or press + and − to zoom. Click, tap or press the arrow keys to select.";

const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);

function label(pen, text, x, y, align, fill = colour("--faint")) {
  Object.assign(pen, { fillStyle: fill, textAlign: align });
  pen.fillText(text, x, y);
}

function box(pen, fill, x, y, width, height) {
  pen.fillStyle = fill;
  pen.fillRect(x, y, width, height);
}

// Marks the multiples of `gap` on the axis, which by default is a round number. A `tick` is so many of the chart's units.
function axis(pen, view, { noun, tick = 1, gap }) {
  const { width, height } = view;
  const [from, to] = [view.from / tick, view.to / tick];
  const least = Math.max((to - from) * (20 + 8 * count(to).length) / width, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const round = [1, 2, 5, 10].map((digit) => digit * power).find((step) => step >= least);
  const step = gap && to - from > gap ? gap * Math.ceil(least / gap) : round;
  label(pen, noun, -6, height + 11, "right");
  for (let value = Math.ceil(from / step) * step; value < to - least / 2; value += step) {
    const x = (value - from) / (to - from) * width;
    box(pen, colour("--faint"), Math.round(x), height, 1, 4);
    label(pen, count(value), x + (x < 30 ? 3 : 0), height + 11, x < 30 ? "left" : "center");
  }
}

function chartSection(id, title, sixths) {
  const card = section(title, sixths);
  const canvas = add(add(card, "div", "", "plot"), "canvas");
  Object.assign(canvas, { id, tabIndex: 0, role: "application", ariaLabel: `${title}. ${HELP}` });
  add(card, "p", "", "legend").id = `${id}-legend`;
  add(card, "output", HELP).id = `${id}-status`;
}

function legend(id, entries) {
  for (const [, name, fill] of entries) {
    const entry = add(byId(`${id}-legend`), "span");
    add(entry, "i").style.background = fill;
    entry.append(name);
  }
}

const distance = (item, value) => Math.max(item.start - value, value - item.end, 0);

function nearest(items, value) {
  return items.reduce((best, item) => (distance(item, value) < distance(best, value) ? item : best), items[0]);
}

// The axis runs from 0 to `total`. Each of `lanes` has a `top` and a `height`, `items` that have a `start` and an `end` in
// rising order, and a way to `describe` one. It may `pick` the item for a place itself, and say which is selected `first`.
// Whenever the user selects, the canvas sends the event `choose` with the item's op.
class Chart {
  constructor(id, { total, lanes, draw, ...axis }) {
    const canvas = byId(id);
    Object.assign(this, { canvas, total: total || 1, draw, axis, selected: null });
    this.lanes = lanes.filter((lane) => lane.items?.length);
    this.addButtons();
    this.listenToPointers();
    this.listenToKeys();
    this.zoomTo(0, this.total);
    new ResizeObserver(() => this.width !== canvas.clientWidth - LEFT && this.paint()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
  }

  get span() {
    return this.to - this.from;
  }

  // The pixel of a place on the axis, or the nearest edge.
  x = (value) => clamp((value - this.from) / this.span, 0, 1) * this.width;
  valueAt = (x) => this.from + clamp(x / this.width, 0, 0.999999) * this.span;

  paint() {
    const { canvas } = this;
    [this.width, this.height] = [canvas.clientWidth - LEFT, canvas.clientHeight - BOTTOM];
    // A hidden or very narrow window leaves no room.
    if (this.width < 1) return;
    const pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => size * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.translate(LEFT, 0);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.draw(pen, this);
    axis(pen, this, this.axis);
    const { item, lane } = this.selected ?? {};
    if (item && item.end >= this.from && item.start <= this.to) {
      Object.assign(pen, { strokeStyle: colour("--text"), lineWidth: 1.5 });
      pen.strokeRect(this.x(item.start) - 1, lane.top + 1, this.x(item.end) - this.x(item.start) + 2, lane.height - 2);
    }
  }

  zoomTo(from, to) {
    const span = clamp(to - from, Math.min(8, this.total), this.total);
    this.from = clamp((from + to - span) / 2, 0, this.total - span);
    this.to = this.from + span;
    Object.assign(this.canvas.dataset, { from: this.from, to: this.to });
    this.paint();
  }

  // It keeps a place still, which by default is what is selected if that can be seen.
  zoomBy(factor, place) {
    const middle = this.selected && (this.selected.item.start + this.selected.item.end) / 2;
    place ??= middle !== null && this.from <= middle && middle <= this.to ? middle : this.from + this.span / 2;
    if (this.span / factor >= 4) this.zoomTo(place - (place - this.from) / factor, place + (this.to - place) / factor);
  }

  panBy(part) {
    this.zoomTo(this.from + part * this.span, this.to + part * this.span);
  }

  // Selects `{ item, lane }` or nothing, and pans to it if it is out of sight.
  select(selected, otherwise = HELP) {
    this.selected = selected;
    const { item, lane } = selected ?? {};
    const textContent = item ? lane.describe(item).replaceAll("\n", " · ") : otherwise;
    Object.assign(byId(`${this.canvas.id}-status`), { textContent, className: textContent === HELP ? "" : "selected" });
    const isOutside = item && (item.end <= this.from || item.start >= this.to);
    this.panBy(isOutside ? ((item.start + item.end) / 2 - this.from) / this.span - 0.5 : 0);
  }

  choose(selected) {
    this.canvas.dispatchEvent(new CustomEvent("choose", { bubbles: true, detail: selected?.item.op ?? null }));
    this.select(selected);
  }

  // What is at a point, or within so many pixels of it.
  find(x, y, reach) {
    const lane = this.lanes.length === 1 ? this.lanes[0] : this.lanes.find(({ top, height }) => top <= y && y < top + height);
    if (!lane || this.width < 1) return null;
    const value = this.valueAt(x);
    const item = lane.pick ? lane.pick(this, x, reach) : nearest(lane.items, value);
    return distance(item, value) <= reach * this.span / this.width + 1 ? { item, lane } : null;
  }

  // Selects the item that is so many places along and lanes down.
  move(along, down) {
    if (!this.lanes.length) return;
    if (!this.selected) {
      const lane = this.lanes.find((lane) => lane.first) ?? this.lanes[0];
      const isInSight = lane.first?.end > this.from && lane.first.start < this.to;
      return this.choose({ lane, item: isInSight ? lane.first : nearest(lane.items, this.from) });
    }
    const { item, lane: old } = this.selected;
    const lane = this.lanes[clamp(this.lanes.indexOf(old) + down, 0, this.lanes.length - 1)];
    const beside = lane.items[clamp(lane.items.indexOf(item) + along, 0, lane.items.length - 1)];
    this.choose({ lane, item: lane === old ? beside : nearest(lane.items, (item.start + item.end) / 2) });
  }

  addButtons() {
    const tools = add(this.canvas.closest("section").firstChild, "span");
    button(tools, "‹", () => this.move(-1, 0), "Select the one before");
    button(tools, "›", () => this.move(1, 0), "Select the next");
    button(tools, "+", () => this.zoomBy(2), "Zoom in");
    button(tools, "−", () => this.zoomBy(0.5), "Zoom out");
    button(tools, "All", () => this.zoomTo(0, this.total), "Show all");
  }

  listenToKeys() {
    const actions = {
      "+": () => this.zoomBy(2),
      "=": () => this.zoomBy(2),
      "-": () => this.zoomBy(0.5),
      "0": () => this.zoomTo(0, this.total),
      ArrowLeft: (event) => (event.shiftKey ? this.panBy(-0.25) : this.move(-1, 0)),
      ArrowRight: (event) => (event.shiftKey ? this.panBy(0.25) : this.move(1, 0)),
      ArrowUp: () => this.move(0, -1),
      ArrowDown: () => this.move(0, 1),
      Home: () => this.move(-Infinity, 0),
      End: () => this.move(Infinity, 0),
      Escape: () => this.choose(null),
    };
    this.canvas.addEventListener("keydown", (event) => {
      if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      actions[event.key](event);
    });
  }

  listenToPointers() {
    const { canvas } = this;
    const [tip, band] = [byId("tip"), Object.assign(add(canvas.parentNode, "div", "", "band"), { hidden: true })];
    const xOf = (event) => event.clientX - canvas.getBoundingClientRect().left - LEFT;
    const reachOf = (event) => REACH[event.pointerType] ?? REACH.mouse;
    const under = (event) => this.find(xOf(event), event.clientY - canvas.getBoundingClientRect().top, reachOf(event));
    // Each pointer that is down: the pixel where it began and where it is, and the place on the axis that it holds.
    const held = new Map();
    // What they are doing: "click", "band" to zoom to a range, or "hold" to take the axis along.
    let gesture;

    const hover = (event) => {
      const found = under(event);
      tip.textContent = found?.lane.describe(found.item) ?? "";
      tip.hidden = !found;
      tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
      tip.style.top = `${Math.max(Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4), 0)}px`;
    };
    const drag = (event, pointer) => {
      pointer.x = clamp(xOf(event), 0, this.width);
      if (gesture === "click" && Math.abs(pointer.x - pointer.start) > reachOf(event)) {
        gesture = event.shiftKey || (event.pointerType === "touch" && this.span < this.total) ? "hold" : "band";
      }
      band.hidden = gesture !== "band";
      band.style.left = `${LEFT + Math.min(pointer.start, pointer.x)}px`;
      band.style.width = `${Math.abs(pointer.x - pointer.start)}px`;
      if (gesture !== "hold") return;
      const [one, other] = held.values();
      const scale = other ? (other.value - one.value) / (other.x - one.x) : this.span / this.width;
      if (scale > 0 && scale < Infinity) this.zoomTo(one.value - one.x * scale, one.value + (this.width - one.x) * scale);
    };
    const release = (event) => {
      const pointer = held.get(event.pointerId);
      held.delete(event.pointerId);
      band.hidden = true;
      if (!pointer || event.type === "pointercancel") return;
      if (gesture === "click") this.choose(under(event));
      if (gesture === "band") this.zoomTo(...[pointer.start, pointer.x].sort((a, b) => a - b).map(this.valueAt));
    };

    canvas.addEventListener("pointerdown", (event) => {
      if (event.button || this.width < 1) return;
      const x = clamp(xOf(event), 0, this.width);
      held.set(event.pointerId, { start: x, x, value: this.valueAt(x) });
      gesture = held.size > 1 ? "hold" : "click";
      if (event.isTrusted) canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (held.has(event.pointerId)) drag(event, held.get(event.pointerId));
      if (event.pointerType !== "touch") hover(event);
    });
    canvas.addEventListener("pointerup", release);
    canvas.addEventListener("pointercancel", release);
    canvas.addEventListener("pointerleave", () => (tip.hidden = true));
    canvas.addEventListener("dblclick", () => (this.choose(null), this.zoomTo(0, this.total)));
    // A trackpad's pinch comes as the wheel with Ctrl. The plain wheel is left to scroll the page.
    canvas.addEventListener("wheel", (event) => {
      if (this.width < 1 || !(event.ctrlKey || Math.abs(event.deltaX) > Math.abs(event.deltaY))) return;
      event.preventDefault();
      if (event.ctrlKey) this.zoomBy(2 ** clamp(-event.deltaY / 50, -1, 1), this.valueAt(xOf(event)));
      else this.panBy(event.deltaX / this.width);
    }, { passive: false });
  }
}
