// The table holds only the rows in view, so that its size does not matter.

const ROW_HEIGHT = 28; // as --row in the styles
const ROWS_AT_ONCE = 22;
const SPARE_ROWS = 8;

// Modules are cut to the depth at which they gather several steps each, such as a whole block.
function groupNames() {
  const cut = (depth) =>
    rows.map((row) => (row.module ?? "").split(".").slice(0, depth).join("."));
  const runs = (names) => names.filter((name, index) => name !== names[index - 1]).length;
  let groups = cut(1);
  for (let depth = 2; depth <= 8; depth++) {
    const finer = cut(depth);
    if (runs(finer) > Math.max(rows.length / 4, runs(groups))) break;
    groups = finer;
  }
  return groups;
}

function meter(row) {
  if (row.allowance === undefined) return "";
  // Logarithmic, with the allowance at the notch.
  const decades = row.error && (row.allowance ? Math.log10(row.error / row.allowance) : 9);
  const share = row.error ? clamp(66 + decades * 22, 4, 100) : 0;
  const bar = element("span");
  bar.style.width = `${row.bad ? Math.max(share, 72) : Math.min(share, 66)}%`;
  return element("div", "meter", bar);
}

function errorCell(row) {
  return row.unchecked && row.error === undefined ? "unchecked" : errorFigure(row.error);
}

// Long names, like `/encoder/layer.3/output/Add` or `attention.grad.mm`, differ at their ends.
function codeCell(row) {
  const short = row.code
    .replace(/(?<![\w.])\/[^\s,()]*(?=\/[^\s,()/]+\/)/g, elided)
    .replace(/^\w[\w.]*(?= =)/, (name) => tail(name, 24))
    .replaceAll("torch.ops.", "");
  const code = highlighted(short);
  code.title = row.code;
  if (!row.recomputed && row.size === 1) return code;
  const tag = element("span", "tag", row.recomputed ? "recomputed" : `+${row.size - 1}`);
  tag.title = `Its step covers ${count(row.size, "operation")}`;
  return [code, tag];
}

function elementsIn({ type }) {
  return type?.match(/\[.*\]/)?.[0].match(/\d+/g)?.reduce((a, b) => a * b, 1);
}

// A column is its title, its class, what a cell shows, and the number that it is sorted by.
function columnsFor(hasModules) {
  const numeric = (key, shown = figure) => [(row) => shown(key(row)), key];
  const statistic = (position) => numeric((row) => row.statistics?.[position]);
  const special = numeric(({ statistics: found }) => found && found[3] + found[4]);
  const judged = [
    [isDiff ? "Difference" : "Own error", "figure error", errorCell, (row) => row.error],
    rows.some((row) => row.allowance !== undefined) && ["Allowance", "gauge", meter],
  ];
  const traced = [
    ["Min", "figure", ...statistic(0)],
    ["Max", "figure", ...statistic(1)],
    ["Mean", "figure mean", ...statistic(2)],
    rows.some((row) => row.statistics?.slice(3).some(Boolean)) && ["NaN, inf", "figure special", ...special],
    rows.some((row) => row.seconds) && ["Time", "figure", ...numeric((row) => row.seconds, duration)],
  ];
  return [
    hasModules && ["Module", "module", (_, group) => group],
    ["Step", "index", (row) => `${row.recomputed ? "~" : ""}${row.number}`, (row) => row.number],
    isComparison && ["The reference", "code", (row) => codeCell(row.counterpart)],
    [isComparison ? `The ${data.other}` : isDiff ? "Code of B" : "Code", "code", codeCell],
    data.lines.length && !isComparison && ["Line", "place", placeOf],
    rows.some((row) => row.type) && ["Value", "type", (row) => row.type, elementsIn],
    ...(isJudged ? judged : traced),
  ].filter(Boolean);
}

// After two recordings part, no allowance is left to exceed.
function isFlagged(row) {
  return row.bad || row.unchecked || row === rows[data.focus] || (isDiff && row.error > 0);
}

function searchText(row) {
  const operations = [...row.operations, ...(row.counterpart?.operations ?? [])];
  const lines = [...row.lines, ...operations.map(([, line]) => line)];
  const places = lines.flatMap((line) => data.lines[line] ?? []);
  const codes = operations.map(([code]) => code);
  const phase = row.backward ? "backward" : "";
  return [`step ${row.number}`, row.name, row.node, row.module, row.type, phase, ...codes, ...places].join("\n").toLowerCase();
}

class Table {
  constructor() {
    for (const id of ["steps", "rows", "search", "flagged", "count"]) {
      this[id] = document.getElementById(id);
    }
    this.groups = groupNames();
    this.columns = columnsFor(this.groups.some(Boolean));
    this.shown = this.ordered = [...rows.keys()];
    const headings = this.columns.map(([title, kind, , key]) => {
      const heading = element(key ? "button" : "span", kind, title);
      if (key) heading.addEventListener("click", () => this.sort(heading, key));
      return heading;
    });
    document.getElementById("columns").append(...headings);
    this.fitColumn("module", this.groups);
    this.fitColumn("place", rows.map(placeOf));
    this.fitColumn("type", rows.map((row) => row.type ?? ""));
    this.fitColumn("index", [`~${rows.at(-1).number}`]);
    this.steps.addEventListener("scroll", () => this.draw());
    this.search.addEventListener("input", () => this.filter());
    this.flagged.addEventListener("change", () => this.filter());
    const [, title, arrow] = address.get("order")?.match(/(.*)(.)/) ?? [];
    const sorted = this.columns.findIndex((column) => column[0] === title && column[3]);
    if (sorted >= 0) this.order(headings[sorted], this.columns[sorted][3], arrow);
    // On the press, since the rows are redrawn before a click would end.
    this.rows.addEventListener("mousedown", (event) => {
      const row = event.target.closest(".row");
      if (!row) return;
      event.preventDefault();
      this.steps.focus({ preventScroll: true });
      choice.set(Number(row.dataset.index));
    });
  }

  fitColumn(kind, texts) {
    const longest = texts.reduce((most, text) => Math.max(most, text.length), 0);
    const width = clamp(longest, kind === "index" ? 5 : 7, 22) * 7 + 2;
    this.steps.parentElement.style.setProperty(`--${kind}-width`, `${width}px`);
  }

  // Rows without the figure come last.
  order(heading, key, arrow) {
    const sign = arrow === "↓" ? -1 : 1;
    for (const other of heading.parentElement.children) delete other.dataset.order;
    heading.dataset.order = arrow;
    const rank = (index) => sign * (key(rows[index]) ?? sign * Infinity);
    this.shown = this.ordered = [...rows.keys()].sort((a, b) => rank(a) - rank(b) || a - b);
  }

  // Largest first, then smallest first.
  sort(heading, key) {
    this.order(heading, key, heading.dataset.order === "↓" ? "↑" : "↓");
    address.set("order", heading.textContent + heading.dataset.order);
    this.filter();
    if (this.shown.length) choice.set(this.shown[0]);
    this.steps.focus({ preventScroll: true });
  }

  filter() {
    const query = this.search.value.trim().toLowerCase();
    const words = query.match(/step \d+|[^\s*]+/g) ?? [];
    this.texts ??= rows.map(searchText);
    this.shown = this.ordered.filter(
      (index) =>
        (!this.flagged.checked || isFlagged(rows[index])) &&
        words.every((word) => this.texts[index].includes(word)),
    );
    if (!this.shown.length) return this.draw();
    const isMeant = ({ name, node, number }) =>
      [name, node, `step ${number}`].some((x) => x?.toLowerCase() === query);
    const meant = this.shown.find((index) => isMeant(rows[index]));
    choice.set(meant ?? (this.shown.includes(choice.index) ? choice.index : this.shown[0]));
  }

  clearFilter() {
    [this.search.value, this.flagged.checked] = ["", false];
    this.shown = this.ordered;
  }

  press(event) {
    if (event.key === "Escape") {
      this.clearFilter();
      return choice.set(choice.index);
    }
    // A listing that has the focus scrolls by the arrows, and the page by the other keys.
    if (event.target !== this.steps && event.target.matches("[tabindex='0']")) return;
    const far = { PageUp: -ROWS_AT_ONCE, PageDown: ROWS_AT_ONCE };
    const ends = { Home: -Infinity, End: Infinity };
    const more = { steps: { ...far, ...ends }, search: far }[event.target.id];
    const move = { ArrowUp: -1, ArrowDown: 1, ...more }[event.key];
    if (!move || !this.shown.length) return;
    event.preventDefault();
    const position = clamp(this.shown.indexOf(choice.index) + move, 0, this.shown.length - 1);
    choice.set(this.shown[position]);
    scrollToChoice();
  }

  reveal(index) {
    if (!this.shown.includes(index)) this.clearFilter();
    this.rows.style.height = `${this.shown.length * ROW_HEIGHT}px`;
    const top = this.shown.indexOf(index) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.steps;
    const nearest = clamp(scrollTop, top + ROW_HEIGHT - clientHeight, top);
    const isFar = Math.abs(nearest - scrollTop) > ROW_HEIGHT;
    this.steps.scrollTop = isFar ? top - (ROWS_AT_ONCE / 2 - 3) * ROW_HEIGHT : nearest;
    this.steps.setAttribute("aria-activedescendant", `row-${index}`);
    this.draw();
  }

  draw() {
    const { shown } = this;
    const all = count(rows.length, data.kind === "check" ? "step" : "row");
    const counted = shown.length < rows.length ? `${shown.length.toLocaleString("en")} of ${all}` : all;
    if (this.count.value !== counted) this.count.value = counted;
    this.rows.style.height = shown.length ? `${shown.length * ROW_HEIGHT}px` : "";
    const top = Math.round(this.steps.scrollTop / ROW_HEIGHT);
    const start = Math.max(top - SPARE_ROWS, 0);
    const nodes = shown
      .slice(start, top + ROWS_AT_ONCE + SPARE_ROWS)
      .map((_, offset) => this.row(start + offset, top));
    this.rows.replaceChildren(...(shown.length ? nodes : [element("p", "nothing", "No step matches.")]));
  }

  row(position, top) {
    const index = this.shown[position];
    const [row, group] = [rows[index], this.groups[index]];
    const opens = group !== this.groups[this.shown[position - 1]];
    const cells = this.columns.map(([, kind, content]) => {
      const inside = content(row, opens || position === top ? group : "");
      const fitted = kind === "module" || kind === "place" ? tail(inside, 22) : inside;
      const cell = element("span", kind, ...[fitted].flat());
      if (fitted !== inside || kind === "type") cell.title = inside ?? "";
      return cell;
    });
    const node = element("div", `row ${opens ? "opens" : ""} ${row.bad ? "flagged" : ""}`, ...cells);
    Object.assign(node, { id: `row-${index}`, role: "option", ariaSelected: index === choice.index });
    Object.assign(node, { ariaPosInSet: position + 1, ariaSetSize: this.shown.length });
    node.dataset.index = index;
    node.style.top = `${position * ROW_HEIGHT}px`;
    return node;
  }
}
