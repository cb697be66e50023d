// Puts the parts of the page together.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

document.getElementById("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
  settings.theme = isDark ? "light" : "dark";
  address.set("theme", settings.theme);
  drawCharts();
});
if (address.get("theme")) document.documentElement.dataset.theme = address.get("theme");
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

const anchorOf = (row) => `${row.number}-${row.name}`;

function chooseByAddress() {
  const wishes = [
    (row) => anchorOf(row) === address.get("step"),
    (row) => row === rows[data.focus],
    (row) => row.node !== undefined && row.node === data.costliest,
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
  choice.listeners.push((index) => address.set("step", anchorOf(rows[index])));
  addEventListener("hashchange", chooseByAddress);
  prefersDark.addEventListener("change", drawCharts);
  addEventListener("resize", drawCharts);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search) return table.press(event);
    event.preventDefault();
    table.search.focus();
  });
  for (const loss of document.querySelectorAll(".losses li")) {
    const index = rows.findIndex((row) => row.node === loss.dataset.node);
    loss.classList.toggle("linked", index >= 0);
    if (index >= 0) loss.addEventListener("click", () => chooseAndShow(index));
  }
}
