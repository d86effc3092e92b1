// Draws the groups' names, a detour's steps, and rings around the shown point and its neighbors, in HTML above the map.
// They change far more often than the points, which Plotly would have to redraw with them.
import { listNeighbors } from "#data";
import { createElement, getElement, truncateMiddle } from "#dom";
import { listRouteSteps } from "#route";
import { FILTER_KEYS, state, subscribe, view } from "#state";

const MAX_LABELED_GROUPS = 40;
const MAX_LABEL_LENGTH = 28;
const MAX_MEDIAN_SAMPLE = 500;
const [CHARACTER_WIDTH, LABEL_HEIGHT] = [7.2, 18]; // in pixels

const map = getElement("map");
let anchors = [];

// Returns fractions of the map's width and height, or null outside it.
function toMapPosition(x, y) {
  const [[left, right], [bottom, top]] = [map.layout.xaxis.range, map.layout.yaxis.range];
  const position = [(x - left) / (right - left), (top - y) / (top - bottom)];
  return position.every((fraction) => fraction >= 0 && fraction <= 1) ? position : null;
}

function createPositionedElement(className, [left, top], text) {
  const element = createElement("span", { className, dir: "auto" }, text);
  Object.assign(element.style, { left: `${100 * left}%`, top: `${100 * top}%` });
  return element;
}

// Returns the member that is nearest the coordinates' medians, so that a divided group's name is on one of its parts.
function findCentralPoint(points) {
  const stride = Math.ceil(points.length / MAX_MEDIAN_SAMPLE);
  const sample = points.filter((point, index) => index % stride === 0 && !Number.isNaN(view.x[point]));
  const [x, y] = [view.x, view.y].map(
    (values) => Float32Array.from(sample, (point) => values[point]).sort()[sample.length >> 1],
  );
  const getDistance = (point) => Math.hypot(view.x[point] - x, view.y[point] - y);
  return sample.reduce((best, point) => (getDistance(point) < getDistance(best) ? point : best), sample[0]);
}

function updateAnchors() {
  const { isCategorical, groups, getGroup } = view.grouping;
  const isLabeled = state.showsLabels && isCategorical && groups.length > 1;
  anchors = [...Map.groupBy(isLabeled ? view.matches : [], getGroup)]
    .filter(([group]) => group.label >= 0)
    .sort(([, a], [, b]) => b.length - a.length)
    .slice(0, MAX_LABELED_GROUPS)
    .map(([group, points]) => ({
      text: truncateMiddle(group.title, MAX_LABEL_LENGTH),
      point: findCentralPoint(points),
    }));
  drawLabels();
}

// Larger groups come first. A name that would overlap an earlier one is dropped until the reader zooms in.
function drawLabels() {
  const container = getElement("labels");
  const { clientWidth: width, clientHeight: height } = container.parentElement;
  const boxes = [];
  for (const { text, point } of anchors) {
    const position = toMapPosition(view.x[point], view.y[point]);
    if (!position) continue;
    const halfWidth = (text.length * CHARACTER_WIDTH) / 2 + 4;
    const x = Math.min(Math.max(position[0] * width, halfWidth), width - halfWidth);
    const y = Math.max(position[1] * height - LABEL_HEIGHT, LABEL_HEIGHT / 2);
    const overlaps = (box) => Math.abs(box.x - x) < box.halfWidth + halfWidth && Math.abs(box.y - y) < LABEL_HEIGHT;
    if (!boxes.some(overlaps)) boxes.push({ text, x, y, halfWidth });
  }
  const steps = listRouteSteps().flatMap(({ point, name }) => {
    const position = toMapPosition(view.x[point], view.y[point]);
    return position ? [createPositionedElement("step", position, name)] : [];
  });
  container.replaceChildren(
    ...boxes.map(({ text, x, y }) => createPositionedElement("label", [x / width, y / height], text)),
    ...steps,
  );
}

function drawRings() {
  const shownPoint = state.hoveredPoint ?? state.activePoint;
  const points = shownPoint === null ? [] : [...listNeighbors(view.layer, shownPoint), shownPoint];
  const rings = points.flatMap((point) => {
    const position = toMapPosition(view.x[point], view.y[point]);
    return position ? [createPositionedElement(point === shownPoint ? "ring shown" : "ring", position)] : [];
  });
  getElement("rings").replaceChildren(...rings);
}

export function initializeOverlay() {
  subscribe(["layerIndex", "space", "coloringKey", "showsLabels", "pathIndex", ...FILTER_KEYS], updateAnchors);
  subscribe(["hoveredPoint", "activePoint"], drawRings);
  map.on("plotly_relayouting", () => {
    if (map.layout.dragmode === "pan") getElement("overlay").hidden = true;
  });
  for (const eventName of ["plotly_afterplot", "plotly_relayout"]) {
    map.on(eventName, () => {
      getElement("overlay").hidden = false;
      drawLabels();
      drawRings();
    });
  }
}
