"use strict";
// Text from a model only ever reaches the page as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const rows = data.rows;
const isJudged = data.kind !== "trace" && data.kind !== "recording";
const isDiff = data.kind === "diff";
const isComparison = data.kind === "compare";
const TOKENS = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<literal>"[^"\n]*"|'[^'\n]*'|(?<![\w./@])\d[\d.]*(?:e[+-]?\d+)?(?![\w/])|\b(?:True|False|None)\b)/,
    /(?<keyword>\b(?:and|as|class|def|elif|else|for|from|if|import|in|is|lambda|not|or|return|while|with)\b)/,
    /(?<call>\b[A-Za-z_]\w*(?=\())/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function highlighted(text) {
  const code = element("code");
  let done = 0;
  for (const found of text.matchAll(TOKENS)) {
    const kind = Object.keys(found.groups).find((name) => found.groups[name]);
    code.append(text.slice(done, found.index), element("span", `token-${kind}`, found[0]));
    done = found.index + found[0].length;
  }
  code.append(text.slice(done));
  return code;
}

function figure(value, digits = 3) {
  if (value === undefined || value === null) return "–";
  const size = Math.abs(value);
  if (size === 1e308) return value > 0 ? "≥ 1e308" : "≤ -1e308";
  if (Number.isInteger(value) && size < 1e7) return String(value);
  if (size >= 1e5 || size < 1e-3) return value.toExponential(digits - 1).replace("e+", "e");
  return String(Number(value.toPrecision(digits)));
}

// An error is measured only up to a limit.
function errorFigure(value) {
  return `${value === (isDiff ? 1000 : 1) ? "≥ " : ""}${figure(value, 2)}`;
}

function duration(seconds) {
  if (seconds === undefined) return "";
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} µs`;
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function placeOf(row) {
  return row.lines.length ? data.lines[row.lines[0]][0] : "";
}

// What stands for the start of a name: the numbers in it, which tell one layer from the next.
function elided(start) {
  const numbers = start.match(/(?<=[./_])\d+(?=[./_]|$)/g);
  return numbers ? `…${numbers.join(".")}…` : "…";
}

// Keeps the end, which has the kind of a layer and the number of a line.
function tail(text, most) {
  if (text.length <= most) return text;
  for (let cut = text.length - most; ; cut++) {
    const short = elided(text.slice(0, cut)) + text.slice(cut);
    const splitsNumber = /^\d\d/.test(text.slice(cut - 1));
    if ((short.length <= most && !splitsNumber) || cut >= text.length) return short;
  }
}

function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

// The address holds the settings of the page, for a reload or a link. A notebook's frame has none.
const address = {
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key),
  pending: {},
  set(key, value) {
    this.pending[key] = value;
    clearTimeout(this.timer); // browsers refuse a change for each repeat of a key
    if (location.protocol === "about:") return;
    this.timer = setTimeout(() => {
      const old = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
      history.replaceState(null, "", `#${new URLSearchParams({ ...old, ...this.pending })}`);
      this.pending = {};
    }, 100);
  },
};

// The one chosen row, which the charts, the table and the detail all follow.
const choice = {
  index: 0,
  listeners: [],
  set(index) {
    this.index = clamp(index, 0, rows.length - 1);
    this.listeners.forEach((listener) => listener(this.index));
  },
};

function scrollToChoice() {
  document.getElementById(`row-${choice.index}`).scrollIntoView({ block: "nearest" });
}

function chooseAndShow(index) {
  choice.set(index);
  document.getElementById("steps").focus({ preventScroll: true });
  scrollToChoice();
}
