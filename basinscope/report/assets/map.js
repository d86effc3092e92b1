// Draws the points with Plotly, and turns its hover, click and selection events into state.
import { allPoints, data, pointCount, splitCoordinates } from "#data";
import { getElement } from "#dom";
import { downloadMapImage } from "#image";
import { FILTER_KEYS, isInGroupFilter, state, subscribe, updateState, view } from "#state";
import { cellCounts, thinPoints } from "#thinning";

const MAX_SVG_POINTS = 3000;
const MODE_BAR_HEIGHT = 32; // the top of #overlay in page.css
const MAX_MARKER_GROWTH = 2.2;
const RANGE_PADDING = 0.05;
const THEME_COLORS = { light: { ink: "#1c1c1c", faint: "#e2e2e2" }, dark: { ink: "#ececec", faint: "#33373e" } };
const CONFIG = {
  responsive: true,
  displaylogo: false,
  displayModeBar: true,
  showTips: false,
  doubleClick: false,
};

const map = getElement("map");
const traceType = pointCount > MAX_SVG_POINTS ? "scattergl" : "scatter";
let tracePoints = []; // for each trace, the point of each of its markers
let extendsSelection = false;

function getMarkerSize(count) {
  return Math.max(3.5, Math.min(8, 250 / Math.sqrt(count)));
}

// A marker that several points share is larger.
function createMarker(points, size, style) {
  const getGrowth = (point) => Math.min(MAX_MARKER_GROWTH, 1 + Math.log2(cellCounts[point]) / 4);
  return { ...style, size: points.map((point) => size * getGrowth(point)), line: { width: 0 } };
}

function createTrace(points, marker, overrides = {}) {
  const [x, y] = [new Float32Array(points.length), new Float32Array(points.length)];
  points.forEach((point, index) => {
    x[index] = view.x[point];
    y[index] = view.y[point];
  });
  return { points, type: traceType, mode: "markers", hoverinfo: "none", x, y, marker, ...overrides };
}

// Points that fail a filter are faint. They cannot be hovered, so none of them hides a match.
function createPointTraces(axes) {
  const traces = [];
  if (view.matches.length < pointCount) {
    const isMatch = new Uint8Array(pointCount);
    for (const point of view.matches) isMatch[point] = 1;
    const others = allPoints.filter((point) => !isMatch[point]);
    const marker = { color: THEME_COLORS[state.theme].faint, size: getMarkerSize(pointCount) };
    traces.push(createTrace(thinPoints(others, axes), marker, { hoverinfo: "skip" }));
  }
  const getStyle = (point) => view.grouping.getGroup(point).style;
  const pointsByStyle = Map.groupBy(thinPoints(view.matches, axes, getStyle), getStyle);
  // Unlabeled points are drawn first, and then the largest groups, so that they do not cover the small ones.
  const groups = view.grouping.groups.toSorted((a, b) => (b.label < 0) - (a.label < 0) || b.count - a.count);
  const size = getMarkerSize(view.matches.length);
  for (const style of new Set(groups.map(({ style }) => style))) {
    const points = pointsByStyle.get(style);
    if (!points) continue;
    const marker = createMarker(points, size, { color: style[state.theme], symbol: style.symbol, opacity: 0.85 });
    traces.push(createTrace(points, marker));
  }
  return traces;
}

function createLineTraces() {
  const color = THEME_COLORS[state.theme].ink;
  const traces = [];
  const path = data.paths[state.pathIndex];
  if (path) {
    const endpoints = [path.points[0], path.points.at(-1)];
    traces.push(createTrace(path.points, { color, size: 5 }, { mode: "lines+markers", line: { color, width: 2 } }));
    traces.push(createTrace(endpoints, {}, { mode: "lines", line: { color, dash: "dot", width: 1 } }));
  }
  const trajectory = view.layer.trajectories.find(({ point }) => point === state.trajectoryPoint);
  if (trajectory && view.space === "pca") {
    const { x, y } = splitCoordinates(trajectory.coordinates);
    const marker = { color, size: Array.from(x, (_, step) => (step ? 4 : 12)) };
    traces.push(createTrace([], marker, { mode: "lines+markers", hoverinfo: "skip", x, y, line: { color, width: 1 } }));
  }
  return traces;
}

// The range covers every point, and a trajectory, whichever of them are drawn.
function computeFullRange(axisName) {
  let [min, max] = [Infinity, -Infinity];
  for (const values of [view, ...createLineTraces()].map((source) => source[axisName])) {
    for (let index = 0; index < values.length; index++) {
      if (values[index] < min) min = values[index];
      if (values[index] > max) max = values[index];
    }
  }
  if (min > max) return [-1, 1];
  const padding = (max - min) * RANGE_PADDING || 1;
  return [min - padding, max + padding];
}

function resetZoom() {
  Plotly.relayout(map, { "xaxis.range": computeFullRange("x"), "yaxis.range": computeFullRange("y") });
}

function drawMap() {
  const coordinatesKey = `${state.layerIndex} ${view.space} ${state.trajectoryPoint}`;
  const keepsZoom = map.layout?.meta === coordinatesKey;
  const [xRange, yRange] = ["x", "y"].map((name) =>
    keepsZoom ? [...map.layout[`${name}axis`].range] : computeFullRange(name),
  );
  const axes = [
    { values: view.x, range: xRange, pixels: map.clientWidth },
    { values: view.y, range: yRange, pixels: map.clientHeight - MODE_BAR_HEIGHT },
  ];
  const traces = [...createPointTraces(axes), ...createLineTraces()];
  tracePoints = traces.map(({ points }) => points);
  const createAxis = (range) => ({ visible: false, type: "linear", range });
  const { ink } = THEME_COLORS[state.theme];
  const layout = {
    meta: coordinatesKey,
    xaxis: createAxis(xRange),
    yaxis: createAxis(yRange),
    margin: { t: MODE_BAR_HEIGHT, r: 0, b: 0, l: 0 },
    // On a touch screen, a drag scrolls the page until the reader picks a tool.
    dragmode: map.layout?.dragmode ?? (matchMedia("(pointer: coarse)").matches ? false : "lasso"),
    selections: [],
    newselection: { line: { color: ink } },
    hovermode: "closest",
    showlegend: false,
    paper_bgcolor: getComputedStyle(document.body).backgroundColor,
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    modebar: { bgcolor: "rgba(0, 0, 0, 0)", color: "#8a8f98", activecolor: ink },
  };
  const resetButton = { name: "reset", title: "Reset zoom", icon: Plotly.Icons.home, click: resetZoom };
  const imageButton = { name: "image", title: "Download PNG", icon: Plotly.Icons.camera, click: downloadMapImage };
  const modeBarButtons = [
    ["lasso2d", "select2d", "zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", resetButton, imageButton],
  ];
  Plotly.react(
    map,
    traces.map(({ points: _, ...trace }) => trace),
    layout,
    { ...CONFIG, modeBarButtons },
  );
}

function getEventPoint({ curveNumber, pointNumber }) {
  return tracePoints[curveNumber][pointNumber];
}

// The even-odd rule, for a polygon with the vertices `x` and `y`.
function isInPolygon(point, { x, y }) {
  const [pointX, pointY] = [view.x[point], view.y[point]];
  let isInside = false;
  for (let i = 0, j = x.length - 1; i < x.length; j = i++) {
    const crossesEdge = y[i] > pointY !== y[j] > pointY;
    if (crossesEdge && pointX < x[i] + ((pointY - y[i]) * (x[j] - x[i])) / (y[j] - y[i])) isInside = !isInside;
  }
  return isInside;
}

// Selects by each point's own coordinates, whether or not it has its own marker. Points that the search or the legend
// has faded are not selected.
function handleSelection(event) {
  if (!event?.range && !event?.lassoPoints) return; // a click, or the outline's removal
  const { x, y } = event.range ?? {};
  const polygon = event.lassoPoints ?? { x: [x[0], x[1], x[1], x[0]], y: [y[0], y[0], y[1], y[1]] };
  const points = allPoints.filter(
    (point) => (view.searchRanks?.[point] ?? true) && isInGroupFilter(point) && isInPolygon(point, polygon),
  );
  const selection = new Set(extendsSelection && state.selection ? [...state.selection, ...points] : points);
  // Plotly is still finishing the drag when it emits the event.
  setTimeout(() => updateState({ selection, hoveredPoint: null }));
}

export function initializeMap() {
  subscribe(["layerIndex", "space", "coloringKey", "theme", "pathIndex", "trajectoryPoint", ...FILTER_KEYS], drawMap);
  map.addEventListener("pointerdown", (event) => {
    extendsSelection = event.shiftKey;
  });
  map.on("plotly_hover", ({ points }) => updateState({ hoveredPoint: getEventPoint(points[0]) }));
  map.on("plotly_unhover", () => updateState({ hoveredPoint: null }));
  map.on("plotly_click", ({ points }) => {
    const activePoint = getEventPoint(points[0]);
    const hasTrajectory = view.space === "pca" && view.layer.trajectories.some(({ point }) => point === activePoint);
    setTimeout(() => updateState(hasTrajectory ? { activePoint, trajectoryPoint: activePoint } : { activePoint }));
  });
  map.on("plotly_relayout", (changes) => {
    const hasZoomed = Object.keys(changes).some((key) => key.includes("axis.range"));
    if (hasZoomed) setTimeout(drawMap);
  });
  map.on("plotly_selected", handleSelection);
  map.on("plotly_doubleclick", () => {
    setTimeout(() => {
      updateState({ selection: null });
      resetZoom();
    });
  });
}
