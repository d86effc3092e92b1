// A coloring divides the points into groups: the basins, the values of a column, or the ranges of a number.
import { allPoints, data, isOutlier, pointCount } from "#data";
import { findPrecision, findRanges, formatScalar } from "#scale";

const MARKERS = [
  ["circle", "●"],
  ["triangle-up", "▲"],
  ["square", "■"],
  ["diamond", "◆"],
  ["triangle-down", "▼"],
  ["cross", "✚"],
];
// Each style is one Plotly trace. The first ones are those of the figures, and the rest are circles of other hues.
const MAX_STYLE_COUNT = 100;
const MAX_POINTS_WITH_SYMBOLS = 10_000; // smaller markers differ only by color
const GOLDEN_ANGLE = 137.508;
const TITLE_KEYWORD_COUNT = 3;
const [UNLABELED, OUTLIER] = [-1, -2];

function createStyle(lightColor, darkColor, markerIndex = 0) {
  const [symbol, glyph] = MARKERS[markerIndex];
  return { light: lightColor, dark: darkColor, color: `light-dark(${lightColor}, ${darkColor})`, symbol, glyph };
}

const GRAY_STYLE = createStyle("#9a9a9a", "#80848c");
const OUTLIER_STYLE = { ...GRAY_STYLE, glyph: "○" };
const CATEGORY_STYLES = Array.from({ length: MAX_STYLE_COUNT }, (_, rank) => {
  const markerIndex = Math.floor(rank / data.colors.length);
  if (markerIndex >= (pointCount > MAX_POINTS_WITH_SYMBOLS ? 1 : MARKERS.length)) {
    const hue = Math.round((rank * GOLDEN_ANGLE) % 360);
    const lightness = 32 + 12 * (rank % 3);
    return createStyle(`hsl(${hue}, 70%, ${lightness}%)`, `hsl(${hue}, 70%, ${lightness + 16}%)`);
  }
  const color = data.colors[rank % data.colors.length];
  return createStyle(color, color === "#000000" ? "#ececec" : color, markerIndex);
});
const SCALE_STYLES = data.scales.light.map((color, step) => createStyle(color, data.scales.dark[step]));

// Returns { groups, getGroup }. `groups` is in the legend's order, and omits those without points.
// With `layer`, its outliers are a group of their own unless they have a label.
function collectGroups(labels, definitions, unlabeledTitle, layer = null) {
  const unlabeled = { label: UNLABELED, title: unlabeledTitle, style: GRAY_STYLE, count: 0 };
  const outliers = { label: OUTLIER, title: "outliers (not on the map)", style: OUTLIER_STYLE, count: 0 };
  const groups = definitions.map((definition, label) => ({ ...definition, label, count: 0 }));
  const getGroup = (point) => groups[labels[point]] ?? (layer && isOutlier(layer, point) ? outliers : unlabeled);
  for (const point of allPoints) getGroup(point).count++;
  return { getGroup, groups: [...groups, unlabeled, outliers].filter(({ count }) => count) };
}

// Groups get their styles by decreasing size, as in the figures.
function groupByCategory(labels, values, { keywords, lens }, titlePrefix, unlabeledTitle, layer = null) {
  const [keywordsByValue, tokensByValue] = [new Map(keywords), new Map(lens?.tokens)];
  const definitions = values.map((value) => {
    const words = keywordsByValue.get(value) ?? [];
    const shortTitle = words.length ? `${value}: ${words.slice(0, TITLE_KEYWORD_COUNT).join(", ")}` : null;
    const name = `${titlePrefix}${value}`;
    return { value, name, title: shortTitle ?? name, keywords: words, lensTokens: tokensByValue.get(value) };
  });
  const grouping = collectGroups(labels, definitions, unlabeledTitle, layer);
  const getSortKey = (group) => (titlePrefix ? Number(group.value) : group.label);
  grouping.groups.sort((a, b) => (a.label < 0) - (b.label < 0) || b.count - a.count || getSortKey(a) - getSortKey(b));
  grouping.groups.forEach((group, rank) => {
    group.style ??= CATEGORY_STYLES[rank % MAX_STYLE_COUNT];
  });
  return { ...grouping, lensLayer: lens?.layer, isCategorical: true };
}

function groupByRange(values, layer = null, unlabeledTitle = "no value") {
  const ranges = findRanges(values);
  const digits = findPrecision(ranges);
  const labels = Int8Array.from(values, (value) => ranges.findIndex(({ max }) => value <= max));
  const definitions = ranges.map(({ min, max }, label) => ({
    title: [...new Set([min, max])].map((value) => formatScalar(value, digits)).join(" to "),
    style: SCALE_STYLES[Math.round((label * (SCALE_STYLES.length - 1)) / Math.max(1, ranges.length - 1))],
  }));
  return { ...collectGroups(labels, definitions, unlabeledTitle, layer), digits };
}

// `key` identifies the choice across layers. `getGrouping` computes the groups on first use.
function createColoring(key, title, computeGrouping, layer = null) {
  let grouping;
  const description = layer ? `${title} at layer ${layer.name}` : title;
  return { key, title, description, getGrouping: () => (grouping ??= computeGrouping()) };
}

function listColumnColorings(column) {
  const mapToPoints = (valueByCode) => Array.from(data.promptIndices, (prompt) => valueByCode[column.codes[prompt]]);
  const colorings = [];
  if (column.isCategorical) {
    const prefix = column.isAnalysisColumn ? `${column.name} ` : "";
    const computeGrouping = () => {
      const labels = column.values.map((value, code) => (column.unlabeledValues.includes(value) ? UNLABELED : code));
      return groupByCategory(mapToPoints(labels), column.values, column, prefix, `no ${column.name}`);
    };
    colorings.push(createColoring(`column:${column.name}`, column.name, computeGrouping));
  }
  if (column.isNumeric) {
    const title = column.isCategorical ? `${column.name} (number)` : column.name;
    const computeGrouping = () => groupByRange(mapToPoints(column.numbers));
    colorings.push(createColoring(`number:${column.name}`, title, computeGrouping));
  }
  return colorings;
}

function listLayerColorings(layer) {
  const computeBasins = () => {
    if (!layer.basins) return collectGroups([], [], `${data.unit}s`, layer);
    const values = Array.from({ length: layer.basins.count }, (_, label) => String(label));
    return groupByCategory(layer.basins.labels, values, layer.basins, "basin ", "noise", layer);
  };
  const scores = layer.scores.map((score) => ({
    ...createColoring(`score:${score.name}`, `score: ${score.name}`, () => groupByRange(score.values, layer), layer),
    score,
  }));
  return [createColoring("basin", "basin", computeBasins, layer), ...scores];
}

// A result of `analyze score` is of one layer, and colors them all.
function createResultColoring(score, index) {
  const title = `score: ${score.name} (layer ${score.layer}, ${score.tokens})`;
  return { ...createColoring(`result:${index}`, title, () => groupByRange(score.values)), score };
}

// Inactive points are gray, and those that the atlas did not read are a group of their own.
function groupByActivation(values) {
  const grouping = groupByRange(
    values.map((value) => value || Number.NaN),
    null,
    "inactive",
  );
  const count = values.filter(Number.isNaN).length;
  if (!count) return grouping;
  const unread = { label: OUTLIER, title: "not in the atlas", style: OUTLIER_STYLE, count };
  for (const group of grouping.groups) if (group.label === UNLABELED) group.count -= count;
  return {
    ...grouping,
    groups: [...grouping.groups, unread].filter((group) => group.count),
    getGroup: (point) => (Number.isNaN(values[point]) ? unread : grouping.getGroup(point)),
  };
}

let featureColorings = [];

// Of the features, only the latest is a coloring, so that the menu and the table stay short. Returns its key.
export function addFeatureColoring(atlas, feature) {
  const key = `feature:${data.atlases.indexOf(atlas)}:${feature.index}`;
  if (featureColorings[0]?.key === key) return key;
  const values = Float32Array.from(atlas.isRead, (isRead) => (isRead ? 0 : Number.NaN));
  feature.points.forEach((point, index) => {
    values[point] = feature.values[index];
  });
  const { layer, site, tokens } = atlas;
  const shading = feature.shading && { ...feature.shading, center: 0, spread: feature.max };
  const score = {
    name: `Feature ${feature.index}`,
    layer,
    site,
    tokens,
    values,
    shading,
    threshold: null,
    isFeature: true,
  };
  featureColorings = [{ ...createColoring(key, `feature ${feature.index}`, () => groupByActivation(values)), score }];
  return key;
}

const resultColorings = data.scores.map(createResultColoring);
const columnColorings = data.columns.flatMap(listColumnColorings);
const coloringsByLayer = new Map(data.layers.map((layer) => [layer, listLayerColorings(layer)]));

export function listColorings(layer) {
  const [basins, ...scores] = coloringsByLayer.get(layer);
  return [basins, ...columnColorings, ...scores, ...resultColorings, ...featureColorings];
}

export function findColoring(layer, key) {
  return listColorings(layer).find((coloring) => coloring.key === key);
}
