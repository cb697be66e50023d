// Puts the parts of the page together.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

document.getElementById("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
  settings.theme = isDark ? "light" : "dark";
  drawCharts();
});
for (const code of document.querySelectorAll(".listing code")) {
  code.replaceWith(highlighted(code.textContent));
}
// By way of the selection, since a notebook's frame is denied `navigator.clipboard`.
document.addEventListener("click", ({ target }) => {
  if (!target.matches(".copy")) return;
  getSelection().selectAllChildren(target.closest(".listing").querySelector("pre"));
  const isCopied = document.execCommand("copy");
  if (isCopied) getSelection().removeAllRanges();
  target.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (target.textContent = "Copy"), 2000);
});

// The address holds the chosen step, for a reload or a link. A notebook's frame has no address.
const anchorOf = (row) => `#${row.number}-${encodeURIComponent(row.name)}`;
let pendingAnchor;

function rememberChoice(index) {
  clearTimeout(pendingAnchor); // browsers refuse a change for each repeat of a key
  if (location.protocol === "about:") return;
  pendingAnchor = setTimeout(() => history.replaceState(null, "", anchorOf(rows[index])), 100);
}

function chooseByAddress() {
  const wishes = [
    (row) => anchorOf(row) === location.hash,
    (row) => row === rows[data.focus],
    (row) => row.lines.some((line) => data.lines[line][0] === data.place),
    (row) => row.bad,
  ];
  choice.set(wishes.map((wish) => rows.findIndex(wish)).find((index) => index >= 0) ?? 0);
}

if (rows.length) {
  const table = new Table();
  addCharts();
  choice.listeners.push((index) => table.reveal(index), showDetail, showGenerated, drawCharts);
  chooseByAddress();
  choice.listeners.push(rememberChoice);
  addEventListener("hashchange", chooseByAddress);
  prefersDark.addEventListener("change", drawCharts);
  addEventListener("resize", drawCharts);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search) return;
    event.preventDefault();
    table.search.focus();
  });
}
