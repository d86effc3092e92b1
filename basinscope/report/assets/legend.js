// The list of the current coloring's groups. It can be searched, and it filters the map and the table.
import { createButton, createElement, createSwatch, formatNumber, formatTokens, getElement, truncateEnd } from "#dom";
import { normalizeText, rankGroup } from "#search";
import { FILTER_KEYS, state, subscribe, updateState, view } from "#state";

const MAX_ENTRIES = 500;
const MAX_TITLE_LENGTH = 200;
const FOCUS_STEPS = { ArrowDown: 1, ArrowUp: -1 };

const list = getElement("legend");
const searchInput = getElement("legend-search");

function getFilteredLabels() {
  return state.groupFilter?.coloring === view.coloring ? state.groupFilter.labels : new Set();
}

function toggleGroup(group, event) {
  const previous = getFilteredLabels();
  const clicked = new Set([group.label]);
  const keepsOthers = event.shiftKey || event.ctrlKey || event.metaKey || previous.isSubsetOf(clicked);
  const labels = keepsOthers ? previous.symmetricDifference(clicked) : clicked;
  updateState({ groupFilter: labels.size ? { coloring: view.coloring, labels } : null });
}

function createEntry(group, count, isPressed) {
  const lens = group.lensTokens && createElement("small", {}, formatTokens(group.lensTokens));
  const title = createElement(
    "span",
    { className: "title", dir: "auto" },
    truncateEnd(group.title, MAX_TITLE_LENGTH),
    lens,
  );
  const countText = count === group.count ? formatNumber(count) : `${formatNumber(count)}/${formatNumber(group.count)}`;
  const countElement = createElement("span", { className: "count" }, countText);
  const button = createButton("", (event) => toggleGroup(group, event), createSwatch(group.style), title, countElement);
  Object.assign(button, { tabIndex: -1, ariaPressed: String(isPressed), value: group.label });
  return createElement("li", { className: count ? "" : "empty" }, button);
}

function renderLegend() {
  const filteredLabels = getFilteredLabels();
  const { groups, getGroup, isCategorical } = view.grouping;
  const pointsByGroup = Map.groupBy(filteredLabels.size ? view.candidates : view.matches, getGroup);
  const getCount = (group) => pointsByGroup.get(group)?.length ?? 0;
  const query = normalizeText(searchInput.value);
  const ranks = new Map(groups.map((group) => [group, rankGroup(group, query)]));
  const listed = groups.filter((group) => ranks.get(group));
  if (isCategorical) listed.sort((a, b) => (a.label < 0) - (b.label < 0) || getCount(b) - getCount(a));
  listed.sort((a, b) => ranks.get(b) - ranks.get(a));
  const focusedLabel = list.contains(document.activeElement) ? document.activeElement.value : null;
  const entries = listed.slice(0, MAX_ENTRIES);
  list.replaceChildren(...entries.map((group) => createEntry(group, getCount(group), filteredLabels.has(group.label))));
  const focused = list.querySelector(`button[value="${focusedLabel}"]`);
  (focused ?? list.querySelector("button"))?.setAttribute("tabindex", "0");
  focused?.focus({ preventScroll: true });
  let status = "";
  if (entries.length < listed.length)
    status = `${MAX_ENTRIES} of ${formatNumber(listed.length)} groups. Type to find the others.`;
  if (!listed.length) status = "No group matches.";
  getElement("legend-status").textContent = status;
}

// The arrow keys move through the buttons of `list`, of which one is in the tab order.
export function moveFocus(list, event) {
  const buttons = [...list.querySelectorAll("button")];
  const next = buttons[buttons.indexOf(event.target) + FOCUS_STEPS[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const button of buttons) button.tabIndex = button === next ? 0 : -1;
  next.focus();
}

export function initializeLegend() {
  subscribe(["coloringKey"], () => {
    searchInput.value = "";
  });
  subscribe(["layerIndex", "coloringKey", ...FILTER_KEYS], renderLegend);
  searchInput.oninput = renderLegend;
  searchInput.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing) list.querySelector("button")?.click();
    else moveFocus(list, event);
  };
  list.onkeydown = (event) => moveFocus(list, event);
}
