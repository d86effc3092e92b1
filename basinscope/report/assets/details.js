// Shows the hovered point, or else the active one: its whole text, its fields and its nearest neighbors.
import { findColoring, listColorings } from "#colorings";
import { getPointId, getPromptText, isOutlier, listNeighbors } from "#data";
import {
  createButton,
  createElement,
  createExcerpt,
  createMarkedText,
  createSwatch,
  formatCount,
  formatTokens,
  getElement,
} from "#dom";
import { createFeatureLinks } from "#features";
import { listFields } from "#fields";
import { createShadedText, createShadingHint } from "#shading";
import { state, subscribe, updateState, view } from "#state";
import { cellCounts } from "#thinning";

const MIN_VISIBLE_PIXELS = 160;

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
  if (lens) properties.push([`lens at layer ${view.layer.name}`, formatTokens(lens[1])]);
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
  const shaded = createShadedText(point);
  const text = shaded?.text ?? createMarkedText(point, view.layer.tokens);
  const textBox = createElement("div", { id: "point-text" }, text);
  const properties = listProperties(point, text.textContent).flatMap(([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", { className: "text", dir: "auto" }, value),
  ]);
  const heading = createElement("h3", { id: "point-id", dir: "auto" }, getPointId(point));
  const mark = text.querySelector("mark");
  const sentences = [
    mark && (mark.className === "mean" ? "The mean of the underlined tokens." : "Read at the marked token."),
    shaded?.caption,
    isOutlier(view.layer, point) && "An outlier at this layer, so it is not on the map.",
    point === state.hoveredPoint && cellCounts[point] > 1 && `${formatCount(cellCounts[point])} share this marker.`,
  ];
  const hint = !shaded && createShadingHint(point, listColorings(view.layer));
  const captionElement = createElement(
    "p",
    { className: "muted" },
    sentences.filter(Boolean).join(" "),
    hint && " ",
    hint,
  );
  const closeButton = createButton("close", () => updateState({ activePoint: null, hoveredPoint: null }), "Close");
  panel.replaceChildren(
    closeButton,
    heading,
    textBox,
    captionElement,
    createElement("dl", {}, ...properties),
    ...createFeatureLinks(point),
    ...createNeighborList(point),
  );
  panel.scrollTop = 0;
  const target = mark ?? shaded?.highestToken;
  if (target && target.className !== "mean") textBox.scrollTop = target.offsetTop - textBox.clientHeight / 2;
}

function isPanelAreaVisible() {
  const { top } = panel.parentElement.getBoundingClientRect();
  return top >= document.querySelector("nav").offsetHeight && top + MIN_VISIBLE_PIXELS <= innerHeight;
}

// If the panel's area is off the screen, the panel floats at the bottom, clear of the focused row.
function revealPanel() {
  const isFloating = panel.classList.toggle("floating", state.activePoint !== null && !isPanelAreaVisible());
  const row = document.activeElement.closest("#prompts tbody tr, #route li");
  if (!isFloating || !row) return;
  scrollBy(0, Math.max(0, row.getBoundingClientRect().bottom - panel.getBoundingClientRect().top));
}

export function initializeDetails() {
  subscribe(["layerIndex", "coloringKey", "hoveredPoint", "activePoint", "atlasIndex"], renderDetails);
  subscribe(["activePoint"], revealPanel);
  // A click on the active row changes no state.
  for (const list of document.querySelectorAll("#prompts tbody, #route ol"))
    list.addEventListener("click", revealPanel);
  addEventListener("scroll", () => {
    const isPastExplorer = getElement("explore").getBoundingClientRect().bottom < MIN_VISIBLE_PIXELS;
    if (isPastExplorer || isPanelAreaVisible()) panel.classList.remove("floating");
  });
}
