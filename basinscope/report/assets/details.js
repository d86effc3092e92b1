// Shows the hovered point, or else the active one: its whole text, its fields and its nearest neighbors.
import { findColoring } from "#colorings";
import { getPointId, getPromptText, listNeighbors } from "#data";
import {
  createButton,
  createElement,
  createExcerpt,
  createMarkedText,
  createSwatch,
  formatLensTokens,
  getElement,
} from "#dom";
import { listFields } from "#fields";
import { state, subscribe, updateState, view } from "#state";

const panel = getElement("details");
const placeholder = [...panel.childNodes];

function listProperties(point, readText) {
  const properties = listFields(view.layer)
    .filter(({ isText }) => !isText)
    .map(({ name, getText, coloringKey }) => {
      const group = coloringKey && findColoring(view.layer, coloringKey).getGrouping().getGroup(point);
      return [name, group ? group.title : getText(point)];
    });
  // A chat template can trim or reformat a prompt.
  if (!readText.includes(getPromptText(point))) properties.push(["as typed", getPromptText(point)]);
  const lens = view.layer.lens.find(([other]) => other === point);
  if (lens) properties.push([`lens at layer ${view.layer.name}`, formatLensTokens(lens[1])]);
  const trajectory = view.layer.trajectories.find((other) => other.point === point);
  if (trajectory) properties.push(["continuation", trajectory.text]);
  return properties.filter(([, value]) => value !== "");
}

function createNeighborList(point) {
  const neighbors = listNeighbors(view.layer, point);
  if (!neighbors.length) return [];
  const { space, isExact } = view.layer.neighbors;
  const title = `Nearest at layer ${view.layer.name} (${space} space${isExact ? "" : ", approximate"})`;
  const entries = neighbors.map((neighbor) => {
    const activate = () => {
      updateState({ activePoint: neighbor });
      panel.focus();
    };
    const button = createButton(
      "",
      activate,
      createSwatch(view.grouping.getGroup(neighbor).style),
      createExcerpt(neighbor),
    );
    return createElement("li", {}, Object.assign(button, { title: getPointId(neighbor) }));
  });
  return [createElement("h3", { className: "muted" }, title), createElement("ol", { id: "neighbors" }, ...entries)];
}

function renderDetails() {
  const point = state.hoveredPoint ?? state.activePoint;
  if (point === null) {
    panel.replaceChildren(...placeholder);
    return;
  }
  const text = createMarkedText(point, view.layer.tokens);
  const textBox = createElement("div", { id: "point-text" }, text);
  const properties = listProperties(point, text.textContent).flatMap(([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", { className: "text", dir: "auto" }, value),
  ]);
  const heading = createElement("h3", { id: "point-id", dir: "auto" }, getPointId(point));
  const mark = text.querySelector("mark");
  const sentences = [
    mark && (mark.className === "mean" ? "The mean of the underlined tokens." : "Read at the marked token."),
    Number.isNaN(view.x[point]) && "An outlier at this layer, so it is not on the map.",
  ];
  const captionElement = createElement("p", { className: "muted" }, sentences.filter(Boolean).join(" "));
  panel.replaceChildren(
    heading,
    textBox,
    captionElement,
    createElement("dl", {}, ...properties),
    ...createNeighborList(point),
  );
  panel.scrollTop = 0;
  if (mark && mark.className !== "mean") textBox.scrollTop = mark.offsetTop - textBox.clientHeight / 2;
}

export function initializeDetails() {
  subscribe(["layerIndex", "coloringKey", "hoveredPoint", "activePoint"], renderDetails);
}
