// Links, history and copying. The URL holds all state: the filters in its query, and a fault in its fragment.

// A fault's fragment is RUNTIME~KEY~KEY..., and may end in @VERSION-STATUS. causes.py defines the keys.
function cardOfFragment(fragment) {
  if (cards.has(fragment)) return cards.get(fragment);
  const [identity, variant] = fragment.split("@");
  const [runtime, ...keys] = identity.split("~");
  const sameFault = [...cards.values()].filter(
    (card) => card.scope === runtime && card.keys.split(" ").some((key) => keys.includes(key)),
  );
  return sameFault.find((card) => card.element.id.endsWith(`@${variant}`)) ?? sameFault[0];
}

// Makes the page show what the URL says. Returns the element that its fragment points to, if any.
function showUrl() {
  const fragment = location.hash.slice(1).replace(/%7e/gi, "~").replace(/%40/g, "@");
  const card = cardOfFragment(fragment);
  const isAbsent = !card && /[~@]/.test(fragment);
  byId("fault-absent").hidden = !isAbsent;
  // After a reload the browser would restore a position from when other cards were unfolded.
  history.scrollRestoration = card || isAbsent ? "manual" : "auto";
  fillFormFromUrl();
  applyFilters(card);
  return isAbsent ? byId("fault-absent") : (card?.element ?? byId(fragment));
}

function followLink(link) {
  const url = new URL(link.href);
  if ("keepFilters" in link.dataset) {
    const query = new URLSearchParams(location.search);
    for (const [name, value] of url.searchParams) query.set(name, value);
    url.search = query;
  }
  dialog.close();
  history.replaceState({ scrollY }, "");
  history.pushState(null, "", url);
  const target = showUrl();
  target?.scrollIntoView();
  if (target?.matches(".card")) target.querySelector("summary").focus({ preventScroll: true });
}

function onFiltersChanged() {
  history.replaceState(null, "", location.pathname + queryFromForm());
  history.scrollRestoration = "auto";
  byId("fault-absent").hidden = true;
  applyFilters();
}

async function copyToClipboard(button) {
  const card = button.closest(".card");
  const what = button.dataset.copy;
  const source = card.querySelector(`pre.${what}`);
  const text = what === "link" ? `${location.href.split(/[?#]/)[0]}#${card.id}` : source.textContent;
  const message = card.querySelector("[role=status]");
  try {
    await navigator.clipboard.writeText(text);
    message.textContent = `Copied the ${what}.`;
  } catch {
    // Browsers offer no clipboard to a page that is served over plain HTTP.
    message.textContent = "The browser blocked copying. Copy the selected text yourself. ";
    if (source) source.parentElement.open = true;
    const selectable = source ?? message.appendChild(Object.assign(document.createElement("code"), { textContent: text }));
    getSelection().selectAllChildren(selectable);
  }
}

function onClick(event) {
  const { target } = event;
  if (target === dialog) dialog.close(); // a click on the backdrop
  if (target.dataset.copy) copyToClipboard(target);
  if (event.ctrlKey || event.metaKey || event.shiftKey) return; // opens a new tab or window
  const cell = target.closest(".matrix td > *")?.parentElement;
  const link = target.closest("a[href^='#'], a[href^='?']");
  const hasSeveralCards = cell?.dataset.cards?.includes(" ");
  if (cell && (!link || hasSeveralCards)) {
    event.preventDefault();
    openCellDialog(cell);
  } else if (link) {
    event.preventDefault();
    followLink(link);
  }
}

document.addEventListener("click", onClick);
form.addEventListener("input", onFiltersChanged);
form.addEventListener("reset", () => setTimeout(onFiltersChanged)); // the fields are cleared after the event
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("popstate", ({ state }) => {
  const target = showUrl();
  if (state) scrollTo(0, state.scrollY);
  else target?.scrollIntoView();
});
showUrl()?.scrollIntoView();
