// The reader's choices, the view that derives from them, and the subscriptions that redraw each part of the page.
import { findColoring } from "#colorings";
import { allPoints, data, splitCoordinates } from "#data";
import { rankPoints } from "#search";

// A choice that a layer lacks is kept, and applies again at a layer that has it.
export const state = {
  layerIndex: data.initial.layer,
  space: data.initial.space,
  coloringKey: data.initial.by === null ? "basin" : `column:${data.initial.by}`,
  theme: "light",
  showsLabels: true,
  pathIndex: null,
  trajectoryPoint: null,
  query: "",
  groupFilter: null, // { coloring, labels }, from the legend
  selection: null, // a Set of points, from the box or the lasso
  activePoint: null,
  hoveredPoint: null,
  atlasIndex: 0,
  feature: null, // the one that the feature panel shows, if the reader chose one
};
export const view = {};
export const FILTER_KEYS = ["query", "groupFilter", "selection"];

const subscriptions = [];

function updateLayerView() {
  view.layer = data.layers[state.layerIndex];
  view.space = state.space in view.layer.layouts ? state.space : "pca";
  view.coloring = findColoring(view.layer, state.coloringKey) ?? findColoring(view.layer, "basin");
  view.grouping = view.coloring.getGrouping();
  Object.assign(view, splitCoordinates(view.layer.layouts[view.space]));
}

export function isInGroupFilter(point) {
  const { groupFilter } = state;
  return !groupFilter || groupFilter.labels.has(groupFilter.coloring.getGrouping().getGroup(point).label);
}

// `view.matches` passes every filter. `view.candidates` passes all but the legend's.
function updateMatches() {
  const { selection, groupFilter } = state;
  view.searchRanks = rankPoints(state.query);
  view.isFiltered = Boolean(view.searchRanks || selection || groupFilter);
  view.candidates = allPoints;
  if (view.searchRanks) view.candidates = view.candidates.filter((point) => view.searchRanks[point]);
  if (selection) view.candidates = view.candidates.filter((point) => selection.has(point));
  view.matches = groupFilter ? view.candidates.filter(isInGroupFilter) : view.candidates;
}

export function updateState(changes) {
  const changedKeys = Object.keys(changes).filter((key) => state[key] !== changes[key]);
  const hasChanged = (keys) => keys.some((key) => changedKeys.includes(key));
  Object.assign(state, changes);
  if (hasChanged(["layerIndex", "space", "coloringKey"])) updateLayerView();
  if (hasChanged(FILTER_KEYS)) updateMatches();
  for (const { keys, render } of subscriptions) if (hasChanged(keys)) render();
}

// Calls `render` now, and whenever one of `keys` changes.
export function subscribe(keys, render) {
  subscriptions.push({ keys, render });
  render();
}

updateLayerView();
updateMatches();
