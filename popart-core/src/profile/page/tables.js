// Tables that sort and filter.

// The columns whose text may wrap, and how many characters they are wide at least.
const LONG = { Source: 36, Layer: 22, What: 24, Codelet: 14, Name: 14, "Fused with": 10 };
const ROWS_AT_ONCE = 500;

function tableSection(id, title, sixths, hint) {
  const card = section(title, sixths, hint);
  add(add(card, "div", "", "scroll"), "table").id = id;
  return card;
}

// A column is a title, a row's value, and for numbers how to write it. `choose` is told of the row that is clicked.
// Where there are shares, rows at the end have those of the rest, so that the column adds up.
function table(id, all, columns, sortedBy, choose) {
  const [header, body] = [add(add(byId(id), "thead"), "tr"), add(byId(id), "tbody")];
  const hasShares = columns.some(([title]) => title === "Share");
  let [rows, descending, limit, selected, lines] = [all, true, ROWS_AT_ONCE, null, new Map()];

  const addCell = (line, [title, value, format], row) => {
    const cell = add(line, "td", "", title === "Share" ? "number share" : format ? "number" : LONG[title] ? "long" : "");
    const text = row ? (format ? format(value(row)) : value(row)) : "";
    add(cell, "span", text);
    if (title === "Share") cell.style.setProperty("--part", text);
    if (LONG[title]) cell.style.setProperty("--least", `${Math.min(LONG[title], text.length + 1)}ch`);
  };
  const addRest = (row) => {
    const line = add(body, "tr", "", "rest");
    columns.forEach((column) => addCell(line, column, column[0] === "Share" && row));
    return line.cells[0];
  };
  const fill = () => {
    const value = columns[sortedBy][1];
    const order = (a, b) => (value(a) > value(b)) - (value(a) < value(b));
    const sorted = rows.toSorted((a, b) => (descending ? order(b, a) : order(a, b)));
    [...header.cells].forEach((cell, index) => (cell.ariaSort = index !== sortedBy ? "none" : descending ? "descending" : "ascending"));
    body.replaceChildren();
    lines = new Map(sorted.slice(0, limit).map((row, index) => {
      const line = add(body, "tr");
      columns.forEach((column) => addCell(line, column, row));
      if (choose) {
        // Tab stops at one row, and the arrow keys reach the others.
        Object.assign(line, { tabIndex: index ? -1 : 0, ariaSelected: row === selected });
        line.addEventListener("click", () => choose(row));
      }
      return [row, line];
    }));
    const rest = sorted.slice(limit);
    const showMore = () => {
      limit += ROWS_AT_ONCE;
      fill();
      lines.get(rest[0]).focus();
    };
    if (rest.length) button(addRest({ busy: sum(rest, (row) => row.busy) }), `and ${count(rest.length)} more`, showMore);
    if (hasShares && rows === all && idle.busy) addRest(idle).textContent = idle.name;
  };
  const restart = () => {
    limit = ROWS_AT_ONCE;
    fill();
    byId(id).parentNode.scrollTop = 0;
  };

  columns.forEach(([title, , format], index) => {
    const cell = add(header, "th", "", format ? "number" : "");
    add(cell, "button", title);
    cell.addEventListener("click", () => {
      [descending, sortedBy] = [index === sortedBy ? !descending : Boolean(format), index];
      restart();
    });
  });
  body.addEventListener("keydown", (event) => {
    const line = event.target;
    const next = { ArrowUp: line.previousSibling, ArrowDown: line.nextSibling, Enter: line, " ": line }[event.key];
    if (!next?.matches("tr[tabindex]")) return;
    event.preventDefault();
    if (next === line) return line.click();
    [line.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  });
  fill();

  const show = (some) => {
    rows = some;
    restart();
  };
  // It scrolls the table to the row, and leaves the page where it is.
  const select = (row) => {
    lines.get(selected)?.setAttribute("aria-selected", false);
    const [line, frame] = [lines.get((selected = row)), byId(id).parentNode];
    if (!line) return;
    line.ariaSelected = true;
    frame.scrollTop = clamp(frame.scrollTop, line.offsetTop + line.offsetHeight - frame.clientHeight, line.offsetTop - header.offsetHeight);
  };
  return { show, select };
}

// The rows whose text has every word. `layer.1` finds `layer.12` only if there is no `layer.1`.
function matching(rows, textOf, query) {
  const patterns = query.split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const whole = (pattern) => (/\d$/.test(pattern) ? `${pattern}(?!\\d)` : pattern);
  const texts = rows.map(textOf);
  const tests = patterns.map((pattern) => {
    const strict = new RegExp(whole(pattern), "i");
    return texts.some((text) => strict.test(text)) ? strict : new RegExp(pattern, "i");
  });
  return rows.filter((_, index) => tests.every((test) => test.test(texts[index])));
}

// The table of ops with its filter, and their times in groups. `time` is the title and the format of a time, and `others` are
// further columns. What is filtered for or clicked is brought out on the timeline.
function opsTables([unit, format], others, { bringOut, reveal }) {
  const times = [["Share", shareOf, percent], [unit, (row) => row.busy, format]];
  const names = [["Source", (op) => op.source], ...(hasLayers ? [["Layer", (op) => op.layer ?? ""]] : [])];
  const columns = [["Op", opName], ...times, ...names, ...others];
  const hint = "click one to find it on the timeline";
  const card = tableSection("ops", "Ops", 6, hint);
  const input = Object.assign(add(card.firstChild, "input"), { id: "filter", type: "search", placeholder: "Filter by name, source or layer" });
  input.ariaLabel = "Filter ops";
  let [kept, chosen] = [ops, null];

  const choose = (op) => {
    list.select((chosen = op));
    bringOut(op || kept !== ops ? new Set((op ? [op] : kept).map(({ index }) => index)) : null);
  };
  const list = table("ops", ops, columns, 1, (op) => {
    choose(op === chosen ? null : op);
    if (chosen) reveal(op.index);
  });
  const keep = (some) => {
    list.show((kept = some));
    choose(null);
    const found = `${count(kept.length)} of ${count(ops.length)}, with ${percent(sum(kept, shareOf))} of the time`;
    card.querySelector("small").textContent = kept === ops ? hint : found;
  };
  const textOf = (op) => columns.map(([, value, format]) => (format ? "" : value(op))).join("\n");
  input.addEventListener("input", () => keep(input.value.trim() ? matching(ops, textOf, input.value.trim()) : ops));
  document.addEventListener("choose", ({ detail }) => choose(ops[detail] ?? null));

  const groups = [["op", (op) => op.name], ["source", (op) => op.source], ...(hasLayers ? [["layer", (op) => op.block]] : [])];
  for (const [noun, group] of groups) {
    tableSection(`by-${noun}`, `Time by ${noun}`, 6 / groups.length);
    table(`by-${noun}`, timesBy(group), [["Name", (row) => row.name], ...times], 1, ({ name }) => {
      input.value = name;
      keep(ops.filter((op) => group(op) === name));
      card.scrollIntoView({ block: "nearest" });
    });
  }
}
