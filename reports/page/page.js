// The page is whole without this script, which adds the filters, the keys, copying and a cell's reason.
const filters = document.getElementById("filters");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function applyFilters() {
  const chosen = new FormData(filters);
  const statuses = chosen.getAll("status");
  const words = chosen.get("q").toLowerCase().split(/\s+/).filter(Boolean);
  const matches = ({ dataset }, text = "") => {
    const whole = `${dataset.model} ${dataset.runtime} ${dataset.property} ${text}`.toLowerCase();
    return (
      (statuses.length === 0 || statuses.includes(dataset.status)) &&
      ["runtime", "property"].every((name) => ["", dataset[name]].includes(chosen.get(name))) &&
      words.every((word) => whole.includes(word))
    );
  };

  const found = new Set();
  for (const article of all("article")) {
    const sightings = all("[data-status]", article);
    const shown = sightings.filter((each) => matches(each, each.dataset.text));
    for (const each of sightings) each.hidden = !shown.includes(each);
    for (const each of shown) found.add(each.dataset.cell);
    article.hidden = shown.length === 0;
  }
  for (const cell of all("td[data-status]")) {
    cell.classList.toggle("filtered", !(found.has(cell.dataset.cell) || matches(cell)));
  }
  for (const part of all("tbody tr, .matrix")) part.hidden = !part.querySelector("td[data-status]:not(.filtered)");
  document.getElementById("nothing").hidden = all(".matrix").some((matrix) => !matrix.hidden);
  for (const matrix of all(".matrix")) makeTabStop(matrix, rowsOf(matrix).flat().find(Boolean));

  const query = new URLSearchParams([...chosen].filter(([, value]) => value)).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`) + location.hash);
}

function readFilters() {
  const query = new URLSearchParams(location.search);
  for (const box of all("[name=status]", filters)) box.checked = query.getAll("status").includes(box.value);
  for (const name of ["runtime", "property", "q"]) filters[name].value = query.get(name) ?? "";
  for (const select of all("select", filters)) select.selectedIndex = Math.max(select.selectedIndex, 0);
}

// A link from another run may name a finding that has since changed its kind, or is gone.
function followLink() {
  const wanted = location.hash.slice(1);
  const ofCell = (selector) => all(selector).find((each) => each.dataset.cell === wanted.split("~")[0]);
  const target = wanted && (document.getElementById(wanted) ?? ofCell("article [data-cell]") ?? ofCell("td"));
  for (const each of all(".linked")) each.classList.remove("linked");
  document.getElementById("gone").hidden = !wanted.includes("~") || target?.id === wanted;
  if (!target) return;
  if (target.closest("[hidden], .filtered")) {
    filters.reset();
    applyFilters();
  }
  const shown = target.closest("article") ?? target;
  shown.classList.add("linked");
  shown.scrollIntoView();
}

// Each row's cells that can be chosen, by column.
function rowsOf(matrix) {
  return all("tbody tr:not([hidden])", matrix).map((row) =>
    all("td", row).map((cell) => (cell.classList.contains("filtered") ? null : cell.firstElementChild)),
  );
}

function makeTabStop(matrix, control) {
  for (const each of all("td > :not([tabindex='-1'])", matrix)) each.tabIndex = -1;
  if (control) control.tabIndex = 0;
}

function moveInMatrix(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const rows = rowsOf(event.currentTarget);
  let row = rows.findIndex((cells) => cells.includes(event.target));
  if (!step || row < 0) return;
  event.preventDefault();
  let column = rows[row].indexOf(event.target);
  do [row, column] = [row + step[0], column + step[1]];
  while (rows[row]?.[column] === null);
  rows[row]?.[column]?.focus();
}

function showReason(button) {
  const { status = "not run", property, runtime, model } = button.parentElement.dataset;
  const dialog = document.getElementById("cell");
  const [heading, rule, reason] = dialog.children;
  heading.textContent = property ? `${status}: ${property} on ${runtime}, ${model}` : status;
  rule.textContent = all("#rules p").find((each) => each.dataset.id === property)?.textContent ?? "";
  reason.textContent = button.title;
  dialog.showModal();
}

async function copy(button) {
  const source = button.closest(".finding").querySelector(`pre.${button.dataset.copy}`);
  const said = button.closest(".actions").querySelector("[role=status]");
  try {
    await navigator.clipboard.writeText(source.textContent);
    said.textContent = `Copied the ${button.dataset.copy}.`;
  } catch {
    source.closest("details").open = true;
    getSelection().selectAllChildren(source);
    said.textContent = "The browser refused. The text is selected: copy it by hand.";
  }
}

filters.addEventListener("input", applyFilters);
filters.addEventListener("reset", () => setTimeout(applyFilters)); // the fields clear after the event
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", followLink);
document.addEventListener("click", ({ target }) => {
  if (target.closest("td button")) showReason(target.closest("td button"));
  if (target.dataset.copy) copy(target);
});
for (const matrix of all(".matrix")) {
  matrix.addEventListener("keydown", moveInMatrix);
  matrix.addEventListener("focusin", ({ target }) => target.matches("td > *") && makeTabStop(matrix, target));
}

// Table heads stick just below the filters, which wrap on a narrow screen.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--filters-height", `${filters.offsetHeight}px`);
}).observe(filters);
readFilters();
applyFilters();
followLink();
