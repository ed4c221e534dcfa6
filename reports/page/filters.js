// Filtering, searching and counting. The page is complete without its scripts: they only make it interactive.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const form = byId("filters");
const DROPDOWNS = ["runtime", "model", "property"];
const UNTESTED = ["missing", "unsupported"];

const rules = new Map(all("#rules p").map((rule) => [rule.dataset.property, rule.textContent]));
const cards = new Map(all(".card").map((element) => [element.id, readCard(element)]));
const cells = all("[data-cell]").map(readCell);

function readCard(element) {
  // A repro script mentions nearly every word, so it is searched only while it is unfolded.
  const script = element.querySelector("pre.script");
  const text = element.textContent.replace(script?.textContent ?? "", "").toLowerCase();
  return { ...element.dataset, element, script, text, cells: [] };
}

function readCell(element) {
  const cell = { ...element.dataset, element };
  cell.cards = cell.cards.split(" ").filter(Boolean).map((id) => cards.get(id));
  for (const card of cell.cards) card.cells.push(cell);
  // A cell that is in no table is explained by its line in the list of omitted cells.
  const explanation = element.querySelector("template")?.content ?? element.closest("li");
  const details = [...explanation.children].filter((child) => !child.matches(".scope"));
  const texts = [cell.status, cell.model, cell.label, cell.property, cell.area, rules.get(cell.property)];
  cell.text = [...texts, ...details.map((child) => child.textContent)].join(" ").toLowerCase();
  return cell;
}

function currentFilters() {
  const values = new FormData(form);
  return {
    ...Object.fromEntries(DROPDOWNS.map((name) => [name, values.get(name)])),
    statuses: values.getAll("status"),
    severities: values.getAll("severity"),
    words: values.get("q").toLowerCase().split(/\s+/).filter(Boolean),
  };
}

function queryFromForm() {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value)).toString();
  return query ? `?${query}` : "";
}

function fillFormFromUrl() {
  const query = new URLSearchParams(location.search);
  for (const box of all("[type=checkbox]", form)) {
    box.checked = query.getAll(box.name).includes(box.value);
    if (box.checked) box.parentElement.hidden = false;
  }
  form.elements.q.value = query.get("q") ?? "";
  for (const name of DROPDOWNS) {
    const dropdown = form.elements[name];
    const value = query.get(name) ?? "";
    dropdown.value = value;
    if (dropdown.selectedIndex < 0 && name === "runtime") dropdown.value = value.split(" ")[0]; // drop the version
    if (dropdown.selectedIndex < 0) dropdown.value = "";
  }
}

const allows = (chosen, value) => chosen.length === 0 || chosen.includes(value);
const containsAll = (text, words) => words.every((word) => text.includes(word));
const matchesRuntime = (item, filters) => ["", item.runtime, item.label].includes(filters.runtime);
const matchesModelAndProperty = (cell, filters) =>
  ["", cell.model].includes(filters.model) && ["", cell.property].includes(filters.property);

function findMatches(filters) {
  const inScope = (cell) => matchesRuntime(cell, filters) && matchesModelAndProperty(cell, filters);
  const cellsFoundBySearch = new Set(cells.filter((cell) => inScope(cell) && containsAll(cell.text, filters.words)));
  const matchingCards = new Set();
  const cellsFoundThroughCards = [];
  for (const card of cards.values()) {
    const scriptText = card.script?.parentElement.open ? card.script.textContent.toLowerCase() : "";
    const ownCells = card.cells.filter(inScope);
    const foundCells = ownCells.filter((cell) => cellsFoundBySearch.has(cell));
    // A card abbreviates a long list of cells, and a cell lacks most of the card's text. Each finds the other.
    const isFound = ownCells.length > 0 && containsAll(card.text + scriptText, filters.words);
    if (isFound && foundCells.length === 0) cellsFoundThroughCards.push(...ownCells);
    if (isFound && allows(filters.statuses, card.status) && allows(filters.severities, card.severity)) {
      matchingCards.add(card);
    }
  }
  const hasSeverity = (cell) =>
    filters.severities.length === 0 || cell.cards.some((card) => filters.severities.includes(card.severity));
  const matchingCells = [...cellsFoundBySearch, ...cellsFoundThroughCards].filter(
    (cell) => allows(filters.statuses, cell.status) && hasSeverity(cell),
  );
  return { cards: matchingCards, cells: new Set(matchingCells) };
}

// Unfolds a <details> for a search or a link, and folds it again afterwards unless it was open before.
function unfoldWhile(details, condition) {
  if (condition && !details.open) {
    details.open = true;
    details.dataset.unfolded = "";
  } else if (!condition && "unfolded" in details.dataset) {
    details.open = false;
    delete details.dataset.unfolded;
  }
}

function showCount(root, count, total) {
  const text = count === total ? [total] : [count, "of", total];
  root.querySelector(".count").textContent = text.map((part) => part.toLocaleString("en")).join(" ");
}

// The card that the URL links to is shown whatever the filters say, so that following a link never resets them.
function showCards(matching, words, linked) {
  for (const card of cards.values()) {
    card.element.hidden = !matching.has(card) && card !== linked;
    card.element.classList.toggle("linked", card === linked);
    const heading = card.element.querySelector("summary").textContent.toLowerCase();
    const matchIsFolded = matching.has(card) && !containsAll(heading, words);
    unfoldWhile(card.element.firstElementChild, card === linked || matchIsFolded);
  }
  const notice = byId("outside-filters");
  notice.hidden = !linked || matching.has(linked);
  linked?.element.after(notice);
  for (const group of all(".card-group")) {
    const members = all(".card", group).map((element) => cards.get(element.id));
    showCount(group, members.filter((card) => matching.has(card)).length, members.length);
    group.hidden = members.every((card) => card.element.hidden);
  }
  const faults = [...cards.values()].filter((card) => card.severity);
  showCount(byId("faults"), faults.filter((card) => matching.has(card)).length, faults.length);
}

// Each toggle shows how many items it would select, given all the other filters.
function showToggleCounts(filters) {
  const groups = {
    status: findMatches({ ...filters, statuses: [] }).cells,
    severity: findMatches({ ...filters, severities: [] }).cards,
  };
  for (const box of all("[type=checkbox]", form)) {
    const count = [...groups[box.name]].filter((item) => item[box.name] === box.value).length;
    showCount(box.parentElement, count, count);
  }
}

// The same numbers as overview.py computes. Coverage follows only the model and the property: a search
// or a severity hides faults, but does not change what was tested.
function showOverview(matching, filters) {
  const isFiles = (item) => item.runtime === document.body.dataset.filesRuntime;
  const attempted = cells.filter((cell) => matchesModelAndProperty(cell, filters) && !UNTESTED.includes(cell.status));
  for (const row of all("#runtimes tr[data-runtime]")) {
    row.hidden = !matchesRuntime(row.dataset, filters);
    const peers = attempted.filter((cell) => isFiles(cell) === isFiles(row.dataset));
    const faults = [...matching].filter((card) => card.severity && card.cells[0].label === row.dataset.label);

    const total = score(row.dataset.label, faults, peers);
    for (const link of all(".total a", row)) {
      link.textContent = total.tested ? total.count(link.dataset.severity) : "–";
      link.classList.toggle("zero", total.count(link.dataset.severity) === 0);
    }
    row.querySelector(".coverage .tested").textContent = total.coverage;
    Object.assign(row.querySelector("meter"), { max: total.testable || 1, value: total.tested });

    for (const column of all(".area", row)) {
      const inArea = (cell) => cell.area === column.dataset.area && matchesModelAndProperty(cell, filters);
      const areaFaults = faults.filter((card) => card.cells.some(inArea));
      const area = score(row.dataset.label, areaFaults, peers.filter(inArea));
      for (const label of all(".area-count", column)) {
        const count = area.count(label.dataset.severity);
        Object.assign(label, { textContent: `${count} ${label.dataset.severity}`, hidden: count === 0 });
      }
      column.querySelector(".no-faults").hidden = area.tested === 0 || areaFaults.length > 0;
      column.querySelector(".tested").textContent = area.coverage;
    }

    const list = row.querySelector(".worst ul");
    const worst = all("li", list).filter((item) => matching.has(cards.get(item.dataset.card)));
    for (const item of list.children) item.hidden = !worst.slice(0, list.dataset.limit).includes(item);
  }
  for (const group of all("#runtimes tbody")) group.hidden = !group.querySelector("tr[data-runtime]:not([hidden])");
  byId("counts-filtered").hidden = queryFromForm() === "";
}

function score(runtimeLabel, faults, peerCells) {
  const tested = peerCells.filter((cell) => cell.label === runtimeLabel && cell.status !== "error").length;
  const testable = new Set(peerCells.map((cell) => `${cell.model}\n${cell.property}`)).size;
  return {
    tested,
    testable,
    coverage: tested ? `${tested} of ${testable} tested` : "not tested",
    count: (severity) => faults.filter((card) => card.severity === severity).length,
  };
}

// Returns whether any line matches.
function showRunDetails(words) {
  const lines = all("#about .searchable li");
  for (const line of lines) line.hidden = !containsAll(line.textContent.toLowerCase(), words);
  if (byId("notes")) {
    byId("notes").hidden = !byId("notes").querySelector("li:not([hidden])");
    unfoldWhile(byId("notes"), words.length > 0);
  }
  return words.length > 0 && lines.some((line) => !line.hidden);
}

function applyFilters(linkedCard) {
  const filters = currentFilters();
  const matching = findMatches(filters);
  showToggleCounts(filters);
  showOverview(matching.cards, filters);
  showCards(matching.cards, filters.words, linkedCard);
  showCells(matching.cells, filters.words);
  const matchesRunDetails = showRunDetails(filters.words);
  const isEmpty = matching.cards.size + matching.cells.size === 0 && !matchesRunDetails;
  byId("no-match").hidden = !isEmpty || queryFromForm() === "";
}
