// A coloring divides the points into groups: the basins, the values of a column, or the quantiles of a number.
import { allPoints, data, pointCount } from "#data";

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
const MAX_QUANTILE_SAMPLE = 10_000;
const TITLE_KEYWORD_COUNT = 3;
const UNLABELED = -1;

function createStyle(lightColor, darkColor, markerIndex = 0) {
  const [symbol, glyph] = MARKERS[markerIndex];
  return { light: lightColor, dark: darkColor, color: `light-dark(${lightColor}, ${darkColor})`, symbol, glyph };
}

const GRAY_STYLE = createStyle("#9a9a9a", "#80848c");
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

// Returns { labels, groups, getGroup }. `groups` is in the legend's order, and omits those without points.
function collectGroups(labels, definitions, unlabeledTitle) {
  const unlabeled = { label: UNLABELED, title: unlabeledTitle, style: GRAY_STYLE, count: 0 };
  const groups = definitions.map((definition, label) => ({ ...definition, label, count: 0 }));
  const getGroup = (point) => groups[labels[point]] ?? unlabeled;
  for (const point of allPoints) getGroup(point).count++;
  return { labels, getGroup, groups: [...groups, unlabeled].filter(({ count }) => count) };
}

// Groups get their styles by decreasing size, as in the figures.
function groupByCategory(labels, values, { keywords, lens }, titlePrefix, unlabeledTitle) {
  const [keywordsByValue, tokensByValue] = [new Map(keywords), new Map(lens?.tokens)];
  const definitions = values.map((value) => {
    const words = keywordsByValue.get(value) ?? [];
    const shortTitle = words.length ? `${value}: ${words.slice(0, TITLE_KEYWORD_COUNT).join(", ")}` : null;
    const name = `${titlePrefix}${value}`;
    return { value, name, title: shortTitle ?? name, keywords: words, lensTokens: tokensByValue.get(value) };
  });
  const grouping = collectGroups(labels, definitions, unlabeledTitle);
  const getSortKey = (group) => (titlePrefix ? Number(group.value) : group.label);
  grouping.groups.sort((a, b) => (a.label < 0) - (b.label < 0) || b.count - a.count || getSortKey(a) - getSortKey(b));
  grouping.groups.forEach((group, rank) => {
    group.style ??= CATEGORY_STYLES[rank % MAX_STYLE_COUNT];
  });
  return { ...grouping, lensLayer: lens?.layer, isCategorical: true };
}

export function formatScalar(value) {
  if (Number.isNaN(value)) return "";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}

function findQuantileBounds(values) {
  const finite = Float64Array.from(values).filter(Number.isFinite);
  const distinct = new Set(finite);
  if (distinct.size <= SCALE_STYLES.length) return [...distinct].sort((a, b) => a - b);
  const stride = Math.ceil(finite.length / MAX_QUANTILE_SAMPLE);
  const sample = finite.filter((_, index) => index % stride === 0).sort();
  return [...new Set(SCALE_STYLES.map((_, step) => sample[Math.floor((step * sample.length) / SCALE_STYLES.length)]))];
}

function groupByQuantile(values) {
  const bounds = findQuantileBounds(values);
  const ranges = bounds.map(() => ({ min: Infinity, max: -Infinity }));
  const labels = Int8Array.from(values, (value) => {
    if (!Number.isFinite(value)) return UNLABELED;
    const label = Math.max(
      0,
      bounds.findLastIndex((bound) => bound <= value),
    );
    ranges[label].min = Math.min(ranges[label].min, value);
    ranges[label].max = Math.max(ranges[label].max, value);
    return label;
  });
  const definitions = ranges.map(({ min, max }, label) => ({
    title: min === max ? formatScalar(min) : `${formatScalar(min)} to ${formatScalar(max)}`,
    style: SCALE_STYLES[Math.round((label * (SCALE_STYLES.length - 1)) / Math.max(1, ranges.length - 1))],
  }));
  return collectGroups(labels, definitions, "no value");
}

export function parseNumber(text) {
  return text.trim() ? Number(text) : Number.NaN;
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
    const computeGrouping = () => groupByQuantile(mapToPoints(column.values.map(parseNumber)));
    colorings.push(createColoring(`number:${column.name}`, title, computeGrouping));
  }
  return colorings;
}

function listLayerColorings(layer) {
  const computeBasins = () => {
    if (!layer.basins) return collectGroups([], [], `${data.unit}s`);
    const values = Array.from({ length: layer.basins.count }, (_, label) => String(label));
    return groupByCategory(layer.basins.labels, values, layer.basins, "basin ", "noise");
  };
  const scores = layer.scores.map(({ name, values }) =>
    createColoring(`score:${name}`, `score: ${name}`, () => groupByQuantile(values), layer),
  );
  return [createColoring("basin", "basin", computeBasins, layer), ...scores];
}

const columnColorings = data.columns.flatMap(listColumnColorings);
const coloringsByLayer = new Map(data.layers.map((layer) => [layer, listLayerColorings(layer)]));

export function listColorings(layer) {
  const [basins, ...scores] = coloringsByLayer.get(layer);
  return [basins, ...columnColorings, ...scores];
}

export function findColoring(layer, key) {
  return listColorings(layer).find((coloring) => coloring.key === key);
}
