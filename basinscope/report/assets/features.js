// The feature panel: a list of the embedded SAE features that can be searched, beside the entry of one.
import { renderMenu } from "#controls";
import { data } from "#data";
import { createButton, createElement, formatTokens, getElement, truncateEnd } from "#dom";
import { createEntry } from "#entry";
import { moveFocus } from "#legend";
import { normalizeText, rankGroup } from "#search";
import { state, subscribe, updateState } from "#state";

const MAX_LINK_COUNT = 6;
const MAX_NAME_LENGTH = 60;

const [list, searchInput] = [getElement("feature-list"), getElement("feature-search")];

function getAtlas() {
  return data.atlases[state.atlasIndex];
}

function getShownFeature() {
  const { features } = getAtlas();
  return features.includes(state.feature) ? state.feature : features[0];
}

// A feature's number, group and tokens match better than the text of its examples.
function rankFeature({ index, separates, topTokens, lens, examples }, query) {
  const fields = { value: String(index), name: separates, keywords: topTokens, lensTokens: lens?.tokens };
  const hasQuery = ({ tokens }) => normalizeText(tokens.join("")).includes(query);
  return rankGroup(fields, query) || examples.filter(hasQuery).length / (examples.length + 1);
}

function createListItem(feature) {
  const { index, topTokens, separates, auc, examples } = feature;
  const group = separates && `${truncateEnd(separates, MAX_NAME_LENGTH)} · AUC ${auc.toFixed(2)}`;
  const name = formatTokens(topTokens) || truncateEnd(examples[0].tokens.join(""), MAX_NAME_LENGTH);
  const title = createElement("span", { className: "title", dir: "auto" }, name, createElement("small", {}, group));
  const select = () => updateState({ feature });
  const button = createButton("", select, createElement("b", {}, String(index)), title);
  return createElement("li", {}, Object.assign(button, { value: index, onfocus: select }));
}

function renderList() {
  const query = normalizeText(searchInput.value);
  const ranks = new Map(getAtlas().features.map((feature) => [feature, rankFeature(feature, query)]));
  const listed = [...ranks.keys()].filter((feature) => ranks.get(feature)).sort((a, b) => ranks.get(b) - ranks.get(a));
  list.replaceChildren(...listed.map(createListItem));
  list.scrollTop = 0;
  getElement("feature-status").textContent = listed.length
    ? ""
    : "No embedded feature matches. To embed another, run sae atlas with --feature N, and write the report again.";
  if (query && listed.length) updateState({ feature: listed[0] });
  markShownFeature();
}

function markShownFeature() {
  const buttons = [...list.querySelectorAll("button")];
  const shown = buttons.find(({ value }) => value === String(getShownFeature().index));
  for (const button of buttons) {
    button.ariaPressed = String(button === shown);
    button.tabIndex = button === (shown ?? buttons[0]) ? 0 : -1;
  }
}

function renderAtlas() {
  const options = data.atlases.map(({ title }, index) => [index, title]);
  renderMenu("feature-atlas", "atlasIndex", options);
  getElement("feature-selection").textContent = getAtlas().description;
  renderList();
}

function renderEntry() {
  getElement("feature").replaceChildren(...createEntry(getAtlas(), getShownFeature()));
  markShownFeature();
}

// For the details of a point: the embedded features that are most active on it.
export function createFeatureLinks(point) {
  const links = (getAtlas()?.features ?? [])
    .map((feature) => ({ feature, value: feature.values[feature.points.indexOf(point)] }))
    .filter(({ value }) => value)
    .sort((a, b) => b.value - a.value)
    .slice(0, MAX_LINK_COUNT)
    .map(({ feature }) => {
      const showFeature = () => {
        searchInput.value = "";
        renderList();
        updateState({ feature });
        list.querySelector('[aria-pressed="true"]').focus();
        getElement("features").scrollIntoView();
      };
      return createButton("link", showFeature, `${feature.index} ${formatTokens(feature.topTokens.slice(0, 1))}`);
    });
  if (!links.length) return [];
  return [
    createElement("h3", { className: "muted" }, "Most active embedded features"),
    createElement("p", { id: "point-features", className: "chips" }, ...links),
  ];
}

export function initializeFeatures() {
  if (!data.atlases.length) return;
  subscribe(["atlasIndex"], renderAtlas);
  subscribe(["atlasIndex", "feature"], renderEntry);
  searchInput.oninput = renderList;
  searchInput.onkeydown = list.onkeydown = (event) => moveFocus(list, event);
}
