// Sorts and filters the tables. It reads text and data attributes, and never parses any as HTML.
const collator = new Intl.Collator(undefined, { numeric: true });
const normalizeText = (text) => text.normalize("NFKC").toLowerCase();

function compareCells(first, second) {
  if ("number" in first.dataset) return first.dataset.number - second.dataset.number;
  return collator.compare(first.dataset.text, second.dataset.text);
}

function sortRows(table, heading) {
  const isAscending = heading.ariaSort !== "ascending";
  for (const cell of heading.parentElement.cells) cell.ariaSort = null;
  heading.ariaSort = isAscending ? "ascending" : "descending";
  const index = heading.cellIndex;
  const rows = [...table.tBodies[0].rows];
  rows.sort((first, second) => compareCells(first.cells[index], second.cells[index]) * (isAscending ? 1 : -1));
  table.tBodies[0].append(...rows);
}

function matchesFilter(row, control) {
  if (control.value === "") return true;
  if (control.type === "search") {
    const query = normalizeText(control.value);
    return [...row.cells].some((cell) => normalizeText(cell.dataset.text ?? "").includes(query));
  }
  const { number, key } = row.cells[control.dataset.column].dataset;
  return control.type === "number" ? Number(number) <= control.valueAsNumber : key === control.value;
}

function filterRows(filters) {
  const controls = [...filters.querySelectorAll("input, select")];
  const rows = [...filters.nextElementSibling.querySelector("tbody").rows];
  for (const row of rows) row.hidden = !controls.every((control) => matchesFilter(row, control));
  filters.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortRows(button.closest("table"), button.parentElement));
}
for (const filters of document.querySelectorAll(".filters")) {
  filters.addEventListener("input", () => filterRows(filters));
  filterRows(filters);
}
