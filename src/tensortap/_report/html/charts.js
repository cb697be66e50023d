// Charts are drawn on a canvas, which stays quick with a mark for each of 10,000 steps.

const MARGIN = { left: 52, right: 12, top: 22, bottom: 22 };
const CHART_FONT = "11px Inter, system-ui, sans-serif";
const MASK_BELOW = -1e37;
const charts = [];

function palette() {
  const probe = document.body.appendChild(element("span"));
  const colours = {};
  for (const name of ["card", "rule", "ink", "muted", "own", "accumulated", "bad", "tone"]) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return colours;
}

function roundStep(span, most) {
  const power = 10 ** Math.floor(Math.log10(span / most));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => span / step <= most) ?? span;
}

// A scale maps a value to a height from 0 to 1. Zero has a line of its own below the decades.
function logScale(values, zeroLabel) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const top = Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0));
  const lowest = Math.floor(powers.reduce((a, b) => Math.min(a, b), top - 2));
  const bottom = Math.max(lowest, top - 48);
  const height = (value) =>
    value > 0 ? 0.12 + 0.88 * Math.max(0, (Math.log10(value) - bottom) / (top - bottom)) : 0;
  const ticks = [[0, zeroLabel]];
  for (let power = top; power >= bottom; power -= Math.ceil((top - bottom) / 5)) {
    ticks.push([10 ** power, Math.abs(power) < 3 ? figure(10 ** power) : `1e${power}`]);
  }
  return { height, ticks };
}

function linearScale(values, label) {
  const low = values.reduce((a, b) => Math.min(a, b), values[0] ?? 0);
  const high = values.reduce((a, b) => Math.max(a, b), low);
  const span = Math.min(high - low, 1e308) || Math.abs(high) || 1;
  const step = roundStep(span, 4);
  const first = Math.ceil(low / step);
  const ticks = [0, 1, 2, 3, 4].map((n) => (first + n) * step).filter((tick) => tick <= low + span);
  return { height: (value) => (value - low) / span, ticks: ticks.map((x) => [x, label(x)]) };
}

class Plot {
  constructor(canvas, size, scale, colours) {
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = CHART_FONT;
    this.pen.textBaseline = "middle";
    Object.assign(this, { size, scale, colours });
    this.right = width - MARGIN.right;
    this.floor = height - MARGIN.bottom;
    this.slot = (this.right - MARGIN.left) / size;
    this.radius = clamp(this.slot / 2.6, 1, 4);
  }

  x(index) {
    return MARGIN.left + (index + 0.5) * this.slot;
  }

  y(value) {
    return this.floor - 4 - this.scale.height(value) * (this.floor - 4 - MARGIN.top);
  }

  box(colour, alpha, x, y, width, height) {
    Object.assign(this.pen, { fillStyle: this.colours[colour], globalAlpha: alpha });
    this.pen.fillRect(x, y, width, height);
    this.pen.globalAlpha = 1;
  }

  text(words, x, y, align, colour = "muted") {
    Object.assign(this.pen, { fillStyle: this.colours[colour], textAlign: align });
    this.pen.fillText(words, x, y);
  }

  axes(unit, label) {
    for (const [value, words] of this.scale.ticks) {
      const y = Math.round(this.y(value));
      this.box("rule", 1, MARGIN.left, y, this.right - MARGIN.left, 1);
      this.text(words, MARGIN.left - 8, y, "right");
    }
    const every = Math.max(1, roundStep(this.size, (this.right - MARGIN.left) / 64));
    const offset = every > 1 ? (every - (label(0) % every)) % every : 0;
    for (let index = offset; index < this.size; index += every) {
      if (this.x(index) > MARGIN.left + 8 || index) {
        this.text(label(index), this.x(index), this.floor + 13, "center");
      }
    }
    this.text(unit, MARGIN.left - 8, this.floor + 13, "right");
  }

  // One path for all slots, so that neighbours that share a pixel do not add up.
  band(colour, alpha, lows, highs) {
    this.pen.beginPath();
    highs.forEach((high, index) => {
      if (high === undefined || high === null) return;
      const top = this.y(high);
      const bottom = this.y(lows?.[index] ?? 0);
      this.pen.rect(this.x(index) - this.slot / 2, top, this.slot, bottom - top);
    });
    Object.assign(this.pen, { fillStyle: this.colours[colour], globalAlpha: alpha });
    this.pen.fill();
    this.pen.globalAlpha = 1;
  }

  line(colour, values) {
    this.pen.beginPath();
    values.forEach((value, index) => {
      if (value !== undefined && value !== null) this.pen.lineTo(this.x(index), this.y(value));
    });
    const lineWidth = this.slot < 1 ? 1 : 1.75;
    Object.assign(this.pen, { strokeStyle: this.colours[colour], lineWidth, lineJoin: "bevel" });
    this.pen.stroke();
  }

  dot(colour, index, value, radius = this.radius) {
    const [x, y] = [this.x(index), this.y(value)];
    if (radius <= 1) return this.box(colour, 1, x - 1, y - 1, 2, 2);
    this.pen.beginPath();
    this.pen.arc(x, y, radius, 0, 2 * Math.PI);
    this.pen.fillStyle = this.colours[colour];
    this.pen.fill();
  }

  // Flagged rows are drawn last and never small, however many others there are.
  dots(values) {
    this.values = values;
    values.forEach((value, index) => value !== undefined && this.dot("own", index, value));
    const flagged = rows.flatMap((row, index) => (row.bad ? [index] : []));
    for (const index of flagged) {
      const [value, areFew] = [values[index], flagged.length < 50];
      const y = value === undefined ? MARGIN.top : this.y(value); // then it is only a line
      if (areFew || value === undefined) this.box("bad", 0.7, this.x(index) - 0.75, y, 1.5, this.y(0) - y);
      if (value !== undefined) this.dot("bad", index, value, areFew ? 5 : 2.5);
    }
  }

  cursor(index) {
    const width = clamp(this.slot, 3, 36);
    const top = MARGIN.top - 4;
    this.box("ink", 0.12, this.x(index) - width / 2, top, width, this.floor - top + 2);
    for (const y of [top - 2, this.floor + 1]) this.box("ink", 1, this.x(index) - width / 2 - 2, y, width + 4, 2);
  }

  callout(index, words) {
    this.pen.font = `600 ${CHART_FONT}`;
    const half = this.pen.measureText(words).width / 2;
    const x = clamp(this.x(index), MARGIN.left + half, this.right - half);
    this.text(words, x, 8, "center", "tone");
  }
}

// `content()` gives the title, the size, the scale, `draw(plot)` and `describe(index)`.
function addChart({ keys, low, choosesRow, content }) {
  const [heading, canvas, tooltip] = [element("h2"), element("canvas"), element("div", "tooltip")];
  const legend = keys.map(([words, colour, shape]) => {
    const key = element("span", `key ${shape ?? ""}`, words);
    key.style.setProperty("--swatch", `var(--${colour})`);
    return key;
  });
  const caption = element("figcaption", "", heading, ...legend);
  const card = element("figure", `card chart ${low ? "low" : ""}`, caption, canvas, tooltip);
  document.getElementById("charts").append(card);
  canvas.role = "img";
  tooltip.hidden = true;
  let shown, plot;
  const indexAt = (event) =>
    clamp(Math.floor((event.offsetX - MARGIN.left) / plot.slot), 0, shown.size - 1);
  // Where many rows share a pixel, a flagged one is meant, or else the nearest dot.
  const meant = (event) => {
    const [index, reach] = [indexAt(event), Math.floor(5 / plot.slot)];
    const start = Math.max(index - reach, 0);
    const near = choosesRow ? rows.slice(start, index + reach + 1).map((_, at) => start + at) : [];
    const away = (at) => Math.hypot(plot.x(at) - event.offsetX, plot.y(plot.values?.[at] ?? 0) - event.offsetY);
    return near.find((at) => rows[at].bad) ?? near.sort((a, b) => away(a) - away(b))[0] ?? index;
  };
  canvas.addEventListener("pointermove", (event) => {
    tooltip.textContent = shown.describe(meant(event));
    tooltip.hidden = false;
    const flip = event.offsetX > canvas.clientWidth / 2 ? tooltip.offsetWidth + 28 : 0;
    tooltip.style.left = `${canvas.offsetLeft + event.offsetX + 14 - flip}px`;
    tooltip.style.top = `${canvas.offsetTop + event.offsetY + 12}px`;
  });
  canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
  if (choosesRow) canvas.addEventListener("click", (event) => chooseAndShow(meant(event)));
  charts.push((colours) => {
    shown = content();
    heading.textContent = canvas.ariaLabel = shown.title;
    plot = new Plot(canvas, shown.size, shown.scale, colours);
    shown.draw(plot);
  });
}

function drawCharts() {
  const colours = palette();
  charts.forEach((draw) => draw(colours));
}

function addStepChart({ title, keys, low, scale, draw, figures }) {
  const content = {
    title,
    size: rows.length,
    scale,
    describe: (index) => `${rows[index].number}  ${rows[index].name}\n${figures(rows[index])}`,
    draw(plot) {
      plot.axes("step", (index) => rows[index].number);
      plot.cursor(choice.index);
      draw(plot);
    },
  };
  addChart({ keys, low, choosesRow: true, content: () => content });
}

function markFocus(plot) {
  const row = rows[data.focus];
  if (row) plot.callout(data.focus, `step ${row.number}: ${tail(row.name, 60)}`);
}

function addErrorChart() {
  const [errors, allowances, accumulated] = ["error", "allowance", "accumulated"].map((key) =>
    rows.map((row) => row[key]),
  );
  const keys = [
    [isDiff ? "difference" : "own error", "own"],
    rows.some((row) => row.bad) && ["beyond rounding", "bad"],
    allowances.some(Boolean) && ["allowance", "own", "area"],
    accumulated.some((error) => error !== undefined) && ["accumulated error", "accumulated", "stroke"],
  ].filter(Boolean);
  addStepChart({
    title: isDiff ? "Relative difference of each value" : "Relative error of each step",
    keys,
    scale: logScale([...errors, ...allowances, ...accumulated], "exact"),
    figures: (row) =>
      row.unchecked ?? `${keys[0][0]} ${errorFigure(row.error)}, allowance ${figure(row.allowance)}`,
    draw(plot) {
      plot.band("own", 0.13, null, allowances);
      plot.line("accumulated", accumulated);
      plot.dots(errors);
      markFocus(plot);
    },
  });
}

function addMagnitudeChart() {
  const sizes = rows.map(({ statistics }) => {
    const ends = (statistics ?? []).slice(0, 2).filter((end) => end !== null && end >= MASK_BELOW);
    return ends.length ? Math.max(...ends.map(Math.abs)) : undefined;
  });
  addStepChart({
    title: "Largest finite magnitude in each value, leaving out a mask's minimum",
    keys: [["value", "own"], [rows.some((row) => row.blamed) ? "at fault, or has a NaN" : "has a NaN", "bad"]],
    low: true,
    scale: logScale(sizes, "0"),
    figures: ({ statistics: found }) =>
      found ? `from ${figure(found[0])} to ${figure(found[1])}` : "no value",
    draw(plot) {
      plot.dots(sizes);
      markFocus(plot);
    },
  });
}

function addTimeChart() {
  const seconds = rows.map((row) => row.seconds);
  addStepChart({
    title: "Time of each step",
    keys: [],
    low: true,
    scale: linearScale([0, ...seconds.filter(Boolean)], (x) => (x ? duration(x) : "0")),
    figures: (row) => duration(row.seconds),
    draw(plot) {
      const width = clamp(plot.slot * 0.7, 1, 28);
      seconds.forEach((value, index) => {
        const top = plot.y(value ?? 0);
        plot.box("own", 1, plot.x(index) - width / 2, top, width, plot.y(0) - top);
      });
    },
  });
}

// A value that was not recorded is followed by one of its step that was.
function historyOf(index) {
  const row = rows[index + !rows[index].history];
  const instead = row === rows[index] ? "" : `, as ${rows[index].name} was not kept by its step`;
  const [lows, highs, means, specials] = [[], [], [], []];
  for (const [period, ...figures] of row.history ?? []) {
    [lows[period], highs[period], means[period], specials[period]] = figures;
  }
  return {
    title: `${row.name} over the calls${instead}`,
    size: data.calls.length,
    scale: linearScale([...lows, ...highs].filter(Number.isFinite), (x) => figure(x)),
    describe: (period) =>
      `from call ${data.calls[period]}\n${figure(lows[period])} to ${figure(highs[period])}, ` +
      `mean ${figure(means[period])}\n${figure(specials[period])} NaN or infinite`,
    draw(plot) {
      plot.axes("call", (period) => data.calls[period]);
      plot.band("own", 0.18, lows.map((low, at) => low ?? highs[at]), highs);
      plot.line("own", means);
      means.forEach((mean, period) => mean !== null && plot.dot("own", period, mean, 1.75));
      specials.forEach((number, period) => {
        const left = plot.x(period) - plot.slot / 2;
        if (number) plot.box("bad", 0.3, left, MARGIN.top, plot.slot, plot.floor - MARGIN.top);
      });
    },
  };
}

function addCharts() {
  if (isJudged) return addErrorChart();
  addMagnitudeChart();
  if (rows.some((row) => row.seconds !== undefined)) addTimeChart();
  if (data.calls?.length > 1) {
    addChart({
      keys: [["mean", "own", "stroke"], ["range", "own", "area"], ["NaN or infinity", "bad", "area"]],
      low: true,
      content: () => historyOf(choice.index),
    });
  }
}
