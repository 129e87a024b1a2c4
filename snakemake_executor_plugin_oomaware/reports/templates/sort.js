// A click on a heading sorts its table: figures from the largest down, words in natural order.
// A second click reverses that. Rows without a figure stay last.
const words = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  const figures = cells.filter((cell) => "value" in cell.dataset);
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : !figures.length;
  const compare = figures.length
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => words.compare(a.textContent, b.textContent);
  const sorted = (figures.length ? figures : cells).sort(ascending ? compare : (a, b) => compare(b, a));

  body.prepend(...sorted.map((cell) => cell.parentElement));
  body.closest(".scrolls").scrollTop = 0;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

for (const heading of document.querySelectorAll("thead th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
