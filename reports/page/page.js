// The page is whole without this script, which adds the filters and a cell's reason.
const filters = document.getElementById("filters");
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function applyFilters() {
  const chosen = new FormData(filters);
  const statuses = chosen.getAll("status");
  const matches = ({ dataset }) =>
    (statuses.length === 0 || statuses.includes(dataset.status)) &&
    ["runtime", "property"].every((name) => ["", dataset[name]].includes(chosen.get(name))) &&
    dataset.model.toLowerCase().includes(chosen.get("model").trim().toLowerCase());

  for (const cell of all("td[data-status]")) cell.classList.toggle("filtered", !matches(cell));
  for (const part of all("tbody tr, .matrix")) part.hidden = !part.querySelector("td[data-status]:not(.filtered)");
  for (const article of all("article")) article.hidden = !matches(article);
  document.getElementById("nothing").hidden = all(".matrix").some((matrix) => !matrix.hidden);
}

function showReason(button) {
  const { status, property, runtime, model } = button.parentElement.dataset;
  const dialog = document.getElementById("cell");
  const [heading, rule, reason] = dialog.children;
  heading.textContent = `${status}: ${property} on ${runtime}, ${model}`;
  rule.textContent = all("#rules p").find((each) => each.dataset.id === property)?.textContent ?? "";
  reason.textContent = button.title;
  dialog.showModal();
}

filters.addEventListener("input", applyFilters);
filters.addEventListener("reset", () => setTimeout(applyFilters)); // the fields clear after the event
filters.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", ({ target }) => {
  const button = target.closest("td button");
  if (button) showReason(button);
});

// Table heads stick just below the filters, which wrap on a narrow screen.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--filters-height", `${filters.offsetHeight}px`);
}).observe(filters);
