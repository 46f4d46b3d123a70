for (const heading of document.querySelectorAll("th")) heading.onclick = () => {
  const sign = heading.getAttribute("aria-sort") == "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0], cell = row => row.cells[heading.cellIndex];
  const order = (a, b) => "value" in a.dataset ? a.dataset.value - b.dataset.value
    : a.textContent.localeCompare(b.textContent, "en", {numeric: true});
  body.append(...[...body.rows].sort((a, b) => sign * order(cell(a), cell(b))));
};
