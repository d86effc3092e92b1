// The search box, the menus, and the list of active filters.
import { listColorings } from "#colorings";
import { data, getPointId, isOutlier, pointCount } from "#data";
import { createButton, formatCount, formatNumber, getElement, truncateMiddle } from "#dom";
import { FILTER_KEYS, state, subscribe, updateState, view } from "#state";
import { focusRow } from "#table";

const SEARCH_DEBOUNCE_MS = 150;
const MAX_LABEL_LENGTH = 60;
const MAX_OPTION_LENGTH = 120;
const SPACE_NAMES = { pca: "PCA", umap: "UMAP", tsne: "t-SNE" };
const NO_OPTION = [null, "none"];

const searchInput = getElement("search");

// `options` has pairs of a value for `state[stateKey]` and a label. A menu without a choice is hidden.
export function renderMenu(id, stateKey, options, shownValue = state[stateKey]) {
  const select = getElement(id);
  select.replaceChildren(
    ...options.map(([value, label]) => new Option(truncateMiddle(label, MAX_OPTION_LENGTH), value ?? "")),
  );
  select.selectedIndex = Math.max(
    0,
    options.findIndex(([value]) => value === shownValue),
  );
  select.onchange = () => updateState({ [stateKey]: options[select.selectedIndex][0] });
  select.parentElement.hidden = options.length < 2;
}

function renderMenus() {
  const hasSeveralChoices = new Set(data.layers.map(({ tokens }) => tokens)).size > 1;
  const formatLayer = ({ name, tokens }) => (hasSeveralChoices ? `${name} (${tokens})` : name);
  const trajectories = view.space === "pca" ? view.layer.trajectories : [];
  renderMenu(
    "layer",
    "layerIndex",
    data.layers.map((layer, index) => [index, formatLayer(layer)]),
  );
  renderMenu(
    "space",
    "space",
    Object.keys(view.layer.layouts).map((space) => [space, SPACE_NAMES[space]]),
    view.space,
  );
  renderMenu(
    "color",
    "coloringKey",
    listColorings(view.layer).map(({ key, title }) => [key, title]),
    view.coloring.key,
  );
  renderMenu("path", "pathIndex", [NO_OPTION, ...data.paths.map(({ label }, index) => [index, label])]);
  renderMenu("trajectory", "trajectoryPoint", [
    NO_OPTION,
    ...trajectories.map(({ point }) => [point, getPointId(point)]),
  ]);
}

// The first sentence is a node of its own, which the map's image also shows.
function renderCaption() {
  const { name, site, tokens, tsneCount, basins } = view.layer;
  const sentences = [];
  if (view.space === "tsne") {
    const placedCount = view.x.filter((x) => !Number.isNaN(x)).length;
    const absentCount = view.x.filter((x, point) => Number.isNaN(x) && !isOutlier(view.layer, point)).length;
    if (tsneCount < placedCount)
      sentences.push(`It was fitted on ${formatCount(tsneCount)}; each of the others is drawn among its nearest.`);
    if (absentCount) sentences.push(`It omits ${formatCount(absentCount)} that were not clustered. PCA shows them.`);
  }
  if (view.coloring.key === "basin")
    sentences.push(
      basins
        ? `Basins: ${basins.description}, in ${basins.space} space.`
        : "No basins were fitted at this layer. To add them, run analyze basins and then report.",
    );
  const { score } = view.coloring;
  if (score)
    sentences.push(
      `${score.isFeature ? score.name : "Scores"} of layer ${score.layer}, site ${score.site}: ${score.tokens}.`,
    );
  if (view.grouping.lensLayer)
    sentences.push(`The legend has each group's top lens tokens at layer ${view.grouping.lensLayer}.`);
  const subject = `${SPACE_NAMES[view.space]} of layer ${name}, site ${site}, tokens ${tokens}.`;
  getElement("caption").replaceChildren(subject, ...sentences.map((sentence) => ` ${sentence}`));
}

function describeGroupFilter({ coloring, labels }) {
  const titles = coloring
    .getGrouping()
    .groups.filter(({ label }) => labels.has(label))
    .map(({ title }) => title);
  return `${coloring.description}: ${titles.length > 1 ? formatCount(titles.length, "group") : titles[0]}`;
}

function renderFilters() {
  const { query, groupFilter, selection } = state;
  const filters = [
    [query.trim() && `search: ${query.trim()}`, { query: "" }],
    [groupFilter && describeGroupFilter(groupFilter), { groupFilter: null }],
    [selection && `selection: ${formatCount(selection.size)}`, { selection: null }],
  ].filter(([label]) => label);
  const buttons = filters.map(([label, changes]) =>
    Object.assign(
      createButton("", () => updateState(changes), truncateMiddle(label, MAX_LABEL_LENGTH)),
      { title: "Remove this filter" },
    ),
  );
  const hadFocus = getElement("filters").contains(document.activeElement);
  getElement("filters").replaceChildren(...buttons);
  if (hadFocus) (buttons[0] ?? getElement("matches")).focus();
  getElement("matches").textContent =
    `${view.isFiltered ? `${formatNumber(view.matches.length)} of ` : ""}${formatCount(pointCount)}`;
}

export function clearFilters(changes = {}) {
  updateState({ query: "", groupFilter: null, selection: null, ...changes });
}

export function initializeControls() {
  subscribe(["layerIndex", "space", "coloringKey", "trajectoryPoint"], renderMenus);
  subscribe(["layerIndex", "space", "coloringKey"], renderCaption);
  subscribe(FILTER_KEYS, renderFilters);
  subscribe(["query"], () => {
    if (searchInput.value !== state.query) searchInput.value = state.query;
  });
  subscribe(["trajectoryPoint"], () => updateState({ activePoint: state.trajectoryPoint ?? state.activePoint }));
  let debounceTimer;
  const applyQuery = () => updateState({ query: searchInput.value });
  searchInput.oninput = () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(applyQuery, SEARCH_DEBOUNCE_MS);
  };
  searchInput.onkeydown = (event) => {
    if (event.isComposing || (event.key !== "Enter" && event.key !== "ArrowDown")) return;
    event.preventDefault();
    applyQuery();
    focusRow(0);
  };
  getElement("show-labels").onchange = (event) => updateState({ showsLabels: event.target.checked });
  // On the document, since a drag on the map leaves nothing focused.
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    searchInput.value = "";
    clearFilters();
  });
}
