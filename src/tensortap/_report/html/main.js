// Puts the parts of the page together.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

document.getElementById("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
  settings.theme = isDark ? "light" : "dark";
  drawCharts();
});
for (const code of document.querySelectorAll(".line code")) {
  code.replaceWith(highlighted(code.textContent));
}

if (rows.length) {
  const table = new Table();
  addCharts();
  choice.listeners.push((index) => table.reveal(index), showDetail, drawCharts);
  choice.set(rows[data.focus] ? data.focus : rows.findIndex((row) => row.bad));
  prefersDark.addEventListener("change", drawCharts);
  addEventListener("resize", drawCharts);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === table.search) return;
    event.preventDefault();
    table.search.focus();
  });
}
