"use strict";
// The profile, and the page's frame. Charts and tables follow, and then the script for this kind of profile puts them together.
// Names from the profile reach the page only through `textContent` and canvases, so they stay text.

const byId = (id) => document.getElementById(id);
const { profile, error, inputs, choices, idle, whole } = JSON.parse(byId("data").textContent);

// Long lists come field by field: the values of each, and which one each row has unless they go in order.
function rowsOf({ length, columns }) {
  const rows = Array.from({ length }, (_, index) => ({ index }));
  for (const [name, [values, picks]] of Object.entries(columns)) {
    rows.forEach((row, index) => (row[name] = values[picks ? picks[index] : index]));
  }
  return rows;
}

const { memory } = profile;
const [ops, steps] = [profile.ops, profile.steps].map(rowsOf);
const hasLayers = ops.some((op) => op.layer);

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const count = (number) => numbers.format(number);
const percent = (part) => `${(100 * part).toFixed(1)}%`;
const shareOf = (row) => row.busy / (whole || 1);
const opName = (op) => op.name + (op.backward ? " (backward)" : "");

function bytes(number) {
  const unit = [10, 20, 30].filter((power) => number >= 2 ** power).length;
  return `${+(number / 1024 ** unit).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][unit]}`;
}

function stepTitle(step) {
  const op = ops[step.op];
  return `step ${step.index}: ${step.name} of ${opName(op)}\n${op.source}${op.layer ? `\nin ${op.layer}` : ""}`;
}

// The ops in groups, each with its time, from the slowest.
function timesBy(group) {
  const times = new Map();
  for (const op of ops) times.set(group(op), (times.get(group(op)) ?? 0) + op.busy);
  return [...times].map(([name, busy]) => ({ name, busy })).sort((a, b) => b.busy - a.busy);
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function button(parent, text, act, name = text) {
  const added = Object.assign(add(parent, "button", text), { title: name, ariaLabel: name });
  added.addEventListener("click", act);
  return added;
}

// Adds a card that is so many sixths of the page wide.
function section(title, sixths, hint = "") {
  const card = add(document.querySelector("main"), "section");
  card.style.setProperty("--sixths", sixths);
  add(add(add(card, "h2"), "span", title), "small", hint);
  return card;
}

function figures(subtitle, entries) {
  if (profile.model) document.title = `${(document.querySelector("h1").textContent = profile.model)} - popart profile`;
  byId("inputs").textContent = inputs.join(", ");
  byId("machine").textContent = subtitle;
  for (const [value, note, className] of entries) {
    const figure = add(byId("figures"), "div", "", className);
    add(figure, "b", value);
    add(figure, "span", note);
  }
}
