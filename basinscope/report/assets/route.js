// Lists the prompts of the chosen detour, from one end to the other.
import { data, getPointId } from "#data";
import { createButton, createElement, createExcerpt, createSwatch, formatCount, getElement } from "#dom";
import { state, subscribe, updateState, view } from "#state";

// The ends are A and B, and the prompts between them are numbered. The map shows the same names.
export function listRouteSteps() {
  const points = data.paths[state.pathIndex]?.points ?? [];
  return points.map((point, index) => ({ point, name: index === points.length - 1 ? "B" : String(index || "A") }));
}

function createStep({ point, name }) {
  const button = createButton(
    "",
    () => updateState({ activePoint: point }),
    createElement("b", {}, name),
    createSwatch(view.grouping.getGroup(point).style),
    createExcerpt(point),
    createElement("bdi", { className: "muted" }, getPointId(point)),
  );
  return createElement("li", {}, button);
}

function renderRoute() {
  const path = data.paths[state.pathIndex];
  const section = getElement("route");
  section.hidden = !path;
  if (!path) return;
  section.querySelector("p").textContent =
    `At layer ${path.layer} (${path.space} space), the shortest route from A to B through nearest neighbors takes ` +
    `${formatCount(path.points.length - 1, "step")}, and is ${path.ratio.toFixed(2)} times as long as the straight line.`;
  section.querySelector("ol").replaceChildren(...listRouteSteps().map(createStep));
}

export function initializeRoute() {
  subscribe(["pathIndex", "layerIndex", "coloringKey"], renderRoute);
}
