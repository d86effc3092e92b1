// A card for each of the largest groups that the headline describes.
import { findColoring } from "#colorings";
import { clearFilters } from "#controls";
import { allPoints, data, getColumnValue } from "#data";
import {
  createButton,
  createElement,
  createExcerpt,
  createSwatch,
  formatCount,
  formatNumber,
  formatTokens,
  getElement,
  truncateEnd,
} from "#dom";
import { state } from "#state";

const MAX_LABEL_COLUMNS = 2;
const MAX_LISTED_VALUES = 3;
const MAX_VALUE_LENGTH = 60;

// The user's own columns of categories whose values recur, with `group` first.
function listLabelColumns() {
  return data.columns
    .filter(
      ({ name, isCategorical, isAnalysisColumn }) => isCategorical && !isAnalysisColumn && name !== data.initial.by,
    )
    .filter(({ values }) => values.length > 1 && values.length <= data.ids.length / 2)
    .sort((a, b) => (b.name === "group") - (a.name === "group") || a.isNumeric - b.isNumeric)
    .slice(0, MAX_LABEL_COLUMNS);
}

function createValueCounts(column, points) {
  const counts = [...Map.groupBy(points, (point) => getColumnValue(column, point))]
    .sort(([, a], [, b]) => b.length - a.length)
    .map(([value, members]) => `${truncateEnd(value, MAX_VALUE_LENGTH) || "(empty)"} ${formatNumber(members.length)}`);
  const remainder =
    counts.length > MAX_LISTED_VALUES ? `, and ${formatNumber(counts.length - MAX_LISTED_VALUES)} more` : "";
  return createElement(
    "p",
    { className: "muted" },
    `${column.name}: ${counts.slice(0, MAX_LISTED_VALUES).join(", ")}${remainder}`,
  );
}

function createCard(card, group, points, coloring) {
  const showGroup = () => {
    const groupFilter = { coloring, labels: new Set([group.label]) };
    clearFilters({ layerIndex: data.initial.layer, coloringKey: coloring.key, groupFilter });
    getElement("explore").scrollIntoView();
  };
  const size = createElement("span", { className: "muted" }, formatCount(card.size));
  const lens =
    group.lensTokens && `Lens at layer ${coloring.getGrouping().lensLayer}: ${formatTokens(group.lensTokens)}`;
  return createElement(
    "div",
    { className: "card" },
    createElement(
      "h3",
      {},
      createSwatch(group.style),
      createButton("link", showGroup, truncateEnd(group.name, MAX_VALUE_LENGTH)),
      size,
    ),
    createElement("p", { className: "keywords" }, group.keywords.join(", ")),
    lens && createElement("p", { className: "muted text" }, lens),
    ...listLabelColumns().map((column) => createValueCounts(column, points)),
    createElement("ul", {}, ...card.central.map((point) => createElement("li", {}, createExcerpt(point)))),
  );
}

export function initializeCards() {
  const coloring = findColoring(data.layers[data.initial.layer], state.coloringKey);
  const { groups, getGroup } = coloring.getGrouping();
  const pointsByGroup = Map.groupBy(allPoints, getGroup);
  for (const card of data.cards) {
    const group = groups.find(({ value }) => value === card.value);
    if (group) getElement("cards").append(createCard(card, group, pointsByGroup.get(group), coloring));
  }
}
