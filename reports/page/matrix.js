// The matrix: hiding rows and columns, sticky headings, arrow keys, and the dialog of a cell.
const matrices = all(".matrix");
const dialog = byId("cell-dialog");

function showCells(matching, words) {
  for (const cell of cells) cell.element.classList.toggle("filtered", !matching.has(cell));
  const isMatch = (element) => element.matches("[data-cell]:not(.filtered)");
  for (const matrix of matrices) {
    const [head, ...rows] = matrix.querySelector("table").rows;
    for (const row of rows) row.hidden = ![...row.cells].some(isMatch);
    for (let column = 1; column < head.cells.length; column++) {
      const hidden = !rows.some((row) => isMatch(row.cells[column]));
      for (const row of [head, ...rows]) row.cells[column].hidden = hidden;
    }
    matrix.hidden = rows.every((row) => row.hidden);
    setTabStop(matrix, controlsByRow(matrix).flat().find(Boolean));
  }
  for (const list of all(".omitted")) {
    for (const line of all("li", list)) line.hidden = ![...line.children].some(isMatch);
    const count = all("[data-cell]:not(.filtered)", list).length;
    list.querySelector(".count").textContent = count === 1 ? "1 cell" : `${count.toLocaleString("en")} cells`;
    list.hidden = count === 0;
    unfoldWhile(list, words.length > 0 || !list.parentElement.querySelector(".matrix:not([hidden])"));
  }
  for (const section of all(".model")) section.hidden = !section.querySelector("[data-cell]:not(.filtered)");
  showCount(byId("matrix"), matching.size, cells.length);
  measureLayout();
}

// The height of the filter bar while it sticks to the top of the window, which it does not on a phone.
const stickyHeight = () => (getComputedStyle(form).position === "sticky" ? form.offsetHeight : 0);

function measureLayout() {
  document.documentElement.style.setProperty("--sticky-height", `${stickyHeight()}px`);
  const tooWide = matrices.map((matrix) => matrix.firstElementChild.offsetWidth > matrix.clientWidth);
  matrices.forEach((matrix, index) => matrix.classList.toggle("fits", !tooWide[index]));
  pinHeadings();
}

// `position: sticky` cannot follow the window from inside an element that scrolls sideways.
function pinHeadings() {
  const top = stickyHeight();
  for (const matrix of matrices) {
    const head = matrix.querySelector("thead");
    const box = matrix.getBoundingClientRect();
    const offset = Math.min(top - box.top, box.height - head.offsetHeight);
    const isPinned = !matrix.classList.contains("fits") && offset > 0 && box.bottom > 0;
    head.style.transform = isPinned ? `translateY(${offset}px)` : "";
  }
}

// The link or button of each visible cell, with null for a cell that is filtered out.
function controlsByRow(matrix) {
  return all("tbody tr:not([hidden])", matrix).map((row) =>
    all("td:not([hidden])", row).map((cell) => (cell.classList.contains("filtered") ? null : cell.firstElementChild)),
  );
}

// A table is a single tab stop, and the arrow keys move within it.
function setTabStop(matrix, control) {
  for (const other of all("td > :is(a, button):not([tabindex='-1'])", matrix)) other.tabIndex = -1;
  if (control) control.tabIndex = 0;
}

function moveWithArrowKeys(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const rows = controlsByRow(event.currentTarget);
  let row = rows.findIndex((controls) => controls.includes(event.target));
  if (!step || event.altKey || row < 0) return; // Alt+Left is the browser's Back
  event.preventDefault();
  let column = rows[row].indexOf(event.target);
  do [row, column] = [row + step[0], column + step[1]];
  while (rows[row]?.[column] === null);
  rows[row]?.[column]?.focus();
}

function openCellDialog(cell) {
  const { property, label, model } = cell.dataset;
  dialog.querySelector("h3").textContent = property ? `${property} on ${label}, with ${model}` : "Not run";
  dialog.querySelector(".content").replaceChildren(cell.querySelector("template").content.cloneNode(true));
  dialog.querySelector(".rule").textContent = rules.has(property) ? `What it checks: ${rules.get(property)}` : "";
  dialog.showModal();
}

for (const matrix of matrices) {
  matrix.addEventListener("keydown", moveWithArrowKeys);
  matrix.addEventListener("focusin", ({ target }) => target.matches("td > *") && setTabStop(matrix, target));
}
addEventListener("scroll", pinHeadings, { passive: true });
addEventListener("resize", measureLayout);
