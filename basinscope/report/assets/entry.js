// One SAE feature's entry: its statistics, lens tokens, groups, histogram and examples.
import { addFeatureColoring } from "#colorings";
import { getPointId } from "#data";
import { createButton, createElement, formatCount, formatNumber, formatTokens, getElement, truncateEnd } from "#dom";
import { formatScalar } from "#scale";
import { createToken } from "#shading";
import { updateState } from "#state";

const DIGITS = 3;
const MAX_NAME_LENGTH = 60;

function createHeading(text) {
  return createElement("h4", {}, text);
}

function createLens({ lens, reversedLens }) {
  const createTokens = (title, { method, tokens }) => [
    createHeading(`Tokens that it ${title} (${method})`),
    createElement(
      "p",
      { className: "chips" },
      ...tokens.map((token) => createElement("bdi", {}, formatTokens([token]))),
    ),
  ];
  const command = createElement("code", {}, "inject lens STORE --sae SAE");
  const hint = ["For the tokens that it promotes, run ", command, " before the report."];
  return [
    ...(lens ? createTokens("promotes", lens) : [createHeading("Lens"), createElement("p", {}, ...hint)]),
    ...(reversedLens ? createTokens("suppresses", reversedLens) : []),
  ];
}

function createGroupBars({ by, groupNames, groupSizes }, { groups, groupCounts }) {
  const bars = groups.map((group, index) => {
    const name = createElement("bdi", { className: "title" }, truncateEnd(groupNames[group], MAX_NAME_LENGTH));
    const count = `${formatNumber(groupCounts[index])} of ${formatNumber(groupSizes[group])}`;
    const bar = createElement(
      "div",
      { className: "frequency" },
      name,
      createElement("span", { className: "count" }, count),
    );
    bar.style.setProperty("--fraction", `${(100 * groupCounts[index]) / groupSizes[group]}%`);
    return bar;
  });
  return [createHeading(`Where it is most often active, by ${by}`), ...bars];
}

function createHistogram({ histogram, max }) {
  const formatBound = (bin) => formatScalar((max * bin) / histogram.length, DIGITS);
  const bars = histogram.map((count, bin) => {
    const title = `${formatBound(bin)} to ${formatBound(bin + 1)}: ${formatCount(count, "prompt")}`;
    const bar = createElement("i", { title });
    bar.style.height = count ? `max(1px, ${(100 * count) / Math.max(...histogram)}%)` : "0";
    return bar;
  });
  const bounds = [0, histogram.length].map((bin) => createElement("span", {}, formatBound(bin)));
  return [
    createHeading("Prompts by activation, where active"),
    createElement("div", { className: "histogram" }, ...bars),
    createElement("div", { className: "axis muted" }, ...bounds),
  ];
}

// A token without text, such as a later byte of a character, joins the one before it.
function mergeEmptyTokens({ tokens, activations, markedIndex }) {
  const merged = [];
  tokens.forEach((text, index) => {
    if (text || !merged.length) merged.push({ text, value: 0, isMarked: false });
    const last = merged.at(-1);
    last.value = Math.max(last.value, activations[index] ?? 0);
    last.isMarked ||= index === markedIndex;
  });
  return merged;
}

function createExample(atlas, feature, example) {
  const scale = { shading: { center: 0, spread: feature.max }, threshold: null };
  const tokens = mergeEmptyTokens(example).map(({ text, value, isMarked }) => {
    const line = text.replaceAll("\n", "↵");
    return value ? createToken(line, value, scale, isMarked) : line;
  });
  const [prefix, suffix] = example.isTruncated.map((isTruncated) => isTruncated && "…");
  const showPrompt = () => {
    updateState({ coloringKey: addFeatureColoring(atlas, feature), activePoint: example.point });
    getElement("explore").scrollIntoView();
  };
  const id = truncateEnd(example.id, MAX_NAME_LENGTH);
  const link = example.point >= 0 && createButton("link", showPrompt, id);
  return createElement(
    "div",
    { className: "example" },
    createElement("span", { className: "count" }, formatScalar(example.activation, DIGITS)),
    createElement("div", { className: "text", dir: "auto" }, prefix, ...tokens, suffix),
    link
      ? Object.assign(link, { title: `Show ${getPointId(example.point)} on the map` })
      : createElement("bdi", {}, id),
  );
}

function createExamples(atlas, feature) {
  return [...Map.groupBy(feature.examples, ({ quantile }) => quantile)].flatMap(([quantile, examples]) => [
    createHeading(quantile === null ? "Strongest activations" : `At the ${100 * quantile}th percentile`),
    ...examples.map((example) => createExample(atlas, feature, example)),
  ]);
}

export function createEntry(atlas, feature) {
  const { index, topTokens, promptCount, separates, auc, link } = feature;
  const colorMap = () => {
    updateState({ coloringKey: addFeatureColoring(atlas, feature) });
    getElement("explore").scrollIntoView();
  };
  const header = createElement(
    "div",
    { className: "controls" },
    createElement("h3", {}, `Feature ${index} `, createElement("bdi", {}, formatTokens(topTokens))),
    Object.assign(createButton("", colorMap, "Color the map"), { id: "color-by-feature" }),
    link && createElement("a", { href: link, target: "_blank", rel: "noreferrer" }, "Neuronpedia"),
  );
  const percentage = formatScalar((100 * promptCount) / atlas.promptCount, DIGITS);
  const summary = createElement(
    "p",
    {},
    `Active on ${formatNumber(promptCount)} of ${formatCount(atlas.promptCount, "prompt")} (${percentage}%). `,
    ...(separates
      ? [
          `It best separates ${atlas.by} `,
          createElement("bdi", {}, `“${separates}”`),
          `, with an AUC of ${auc.toFixed(2)}.`,
        ]
      : []),
  );
  const charts = [
    feature.groups.length && createGroupBars(atlas, feature),
    createHistogram(feature),
    createLens(feature),
  ];
  const chartElements = charts.filter(Boolean).map((children) => createElement("div", {}, ...children));
  return [
    header,
    summary,
    createElement("div", { className: "feature-charts" }, ...chartElements),
    ...createExamples(atlas, feature),
  ];
}
