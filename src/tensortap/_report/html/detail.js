// The panel about the chosen step.

const MOST_NEIGHBOURS = 12;
const ERROR_AND_EFFECT =
  "The own error is that of this value. The effect is what it grows or shrinks to in the results.";
const readers = rows.map(() => []);
rows.forEach((row, index) => row.reads.forEach((read) => readers[read].push(index)));

function status(row) {
  const tag = (tone, words) => element("span", `tag ${tone}`, words);
  if (row.bad) return tag("bad", isJudged ? "beyond rounding" : row.blamed ? "at fault" : "has a NaN");
  if (row.unchecked) return tag("unsure", "unchecked");
  if (row.recomputed) return tag("", "recomputed");
  if (isJudged && row.allowance === undefined) {
    if (!isDiff) return tag("", "judged with a later step");
    if (row.error && row.number > rows.find((x) => x.bad)?.number) return tag("", "after the divergence");
  }
  return isJudged && tag("good", row.error ? "within rounding" : "exact");
}

function figures(row) {
  const [low, high, mean, nans, infinities] = row.statistics ?? [];
  const error = (value) => value && errorFigure(value);
  const entries = [
    [isDiff ? "Difference" : "Own error", error(row.error), row.bad],
    ["Effect on results", row.effect],
    ["Allowance", row.allowance],
    ["Accumulated", error(row.accumulated)],
    ["Min", low],
    ["Max", high],
    ["Mean", mean],
    ["NaN", nans, nans],
    ["Infinite", infinities],
    ["Time", duration(row.seconds) || undefined],
  ];
  const tiles = entries
    .filter(([, value]) => value !== undefined)
    .map(([title, value, isBad]) => {
      const shown = typeof value === "string" ? value : figure(value, isJudged ? 2 : 4);
      return element("div", isBad && "bad", element("dt", "", title), element("dd", "", shown));
    });
  return element("dl", "figures", ...tiles);
}

function operations(row, whose = "") {
  const box = element("div", "operations");
  box.tabIndex = 0;
  const hidden = row.size - row.operations.length;
  if (hidden) box.append(element("p", "", `After ${count(hidden, "earlier operation")}:`));
  row.operations.forEach(([code, line], position) => {
    if (line !== null && line !== row.operations[position - 1]?.[1]) {
      const [place, source] = data.lines[line];
      const origin = element("p", "", source && source !== code ? `${place} · ${source}` : place);
      origin.title = source;
      box.append(origin);
    }
    const node = box.appendChild(highlighted(code));
    const targets = code.split(" = ")[0].split(", ");
    if (row.size > 1 && targets.some((name) => row.blamed?.includes(name))) node.className = "blamed";
  });
  return [element("h3", "", count(row.size, "operation") + whose), box];
}

function neighbours(title, indices) {
  const buttons = indices.slice(0, MOST_NEIGHBOURS).map((index) => {
    const button = element("button", rows[index].bad && "bad", rows[index].name);
    button.addEventListener("click", () => {
      choice.set(index);
      document.querySelector("#detail h2").focus({ preventScroll: true }); // the button is gone
    });
    return button;
  });
  const more = indices.length - buttons.length;
  const remark = indices.length ? more && `and ${more} more` : "no other step";
  const ending = remark ? element("p", "muted", remark) : null;
  return element("div", "", element("h3", "", title), ...buttons, ending);
}

function ends(left, right) {
  return element("div", "ends", element("span", "", left), element("span", "", right));
}

function histogram({ bins, low, high, type, leftOut, isSample, moment }) {
  const tallest = Math.max(...bins);
  const size = [...bins, ...leftOut.map(([, number]) => number)].reduce((a, b) => a + b);
  const total = size.toLocaleString("en");
  const others = leftOut.map(([kind, number]) =>
    element("p", "", `Not drawn: ${number.toLocaleString("en")} of ${total} ${kind}.`),
  );
  const heading = element("h3", "", "Histogram");
  const what = `${data.kind === "check" ? "the step's result, " : ""}${type}`;
  const when = moment ? `, in ${moment}` : "";
  const caption = element("p", "muted", `${isSample ? `A sample of ${total} from` : "All of"} ${what}${when}`);
  if (!tallest) return [heading, caption, ...others];
  const same = element("p", "", `All ${others.length ? "others " : ""}${isSample ? "in the sample " : ""}are ${figure(low)}.`);
  if (low === high) return [heading, caption, ...others, same];
  const bars = bins.map((number) => {
    const bar = element("span");
    bar.style.height = number ? `${Math.max((100 * number) / tallest, 3)}%` : "0";
    return bar;
  });
  const chart = element("div", "histogram", ...bars);
  Object.assign(chart, { role: "img", ariaLabel: `From ${figure(low)} to ${figure(high)}` });
  return [heading, caption, chart, ends(figure(low), figure(high)), ...others];
}

function errorMap({ map, largest }, isBad) {
  if (!map.length) return [];
  const cells = [...map.join("")].map((shade) => {
    const cell = element("span");
    cell.style.setProperty("--strength", `${shade === "x" ? 100 : (shade * 100) / 9}%`);
    if (shade === "x") cell.style.setProperty("--shade", "var(--keyword)");
    return cell;
  });
  const grid = element("div", "map", ...cells);
  grid.style.gridTemplateColumns = `repeat(${map[0].length}, 1fr)`;
  grid.style.height = `${clamp(map.length * 9, 22, 108)}px`;
  grid.style.setProperty("--shade", isBad ? "var(--bad)" : "var(--own)");
  const special = map.some((line) => line.includes("x")) ? "; purple is NaN or infinite" : "";
  const legend = `up to ${figure(largest)}${special}`;
  Object.assign(grid, { role: "img", ariaLabel: `Errors ${legend}` });
  const heading = element("h3", "", "Where the error lies");
  return [heading, grid, ends("last axis across, the others down", legend)];
}

function showDetail(index) {
  const row = rows[index];
  const facts = [`Step ${row.number}`, row.backward && "backward", !row.picture && row.type, row.module && `in ${row.module}`];
  const isUnrecorded = !isJudged && row.blamed && !row.statistics;
  const isFusedAway = isUnrecorded || row.recomputed;
  const heading = element("h2", "", row.name, status(row));
  heading.tabIndex = -1;
  const parts = [
    heading,
    element("p", "muted", facts.filter(Boolean).join(" · ")),
    row.unchecked && element("p", "", `Not checked: ${row.unchecked}.`),
    isUnrecorded && element("p", "", "Its value was not recorded."),
    figures(row),
    row.effect !== undefined && element("p", "muted", ERROR_AND_EFFECT),
    row.history && element("p", "muted", "These figures are over all calls."),
    element("div", "neighbours", neighbours("The step reads", row.reads), !isFusedAway && neighbours("Read by", readers[index])),
  ];
  const { picture } = row;
  const pictures = picture ? [...histogram(picture), ...errorMap(picture, row.bad)] : [];
  const panel = document.getElementById("detail");
  const code = row.counterpart
    ? [...operations(row.counterpart, " of the reference"), ...operations(row, ` of the ${data.other}`)]
    : operations(row, isDiff ? " of B" : "");
  panel.replaceChildren(...[parts, code, pictures].map((x) => element("div", "", ...x)));
  const blamed = panel.querySelector(".blamed");
  if (blamed) blamed.parentElement.scrollTop = blamed.offsetTop - 48;
}

function showGenerated(index) {
  const { generated, number } = rows[index];
  const panel = document.getElementById("generated");
  panel.hidden = !rows.some((row) => row.generated);
  const listings = (generated ?? []).map(([title, position, cut]) => {
    const text = data.texts[position];
    const code = element("pre", !text.includes("\n") && "brief", highlighted(text));
    code.tabIndex = 0;
    const heading = element("h3", "", title, element("button", "copy", "Copy"));
    return element("div", "listing", heading, code, cut && element("p", "", cut));
  });
  const why = generated ? "Left out, to keep the page small." : "There is none for this step.";
  const content = listings.length ? listings : [element("p", "muted", why)];
  panel.replaceChildren(element("h2", "", `The generated code of step ${number}`), ...content);
}
