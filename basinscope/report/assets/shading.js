// A prompt's text, with each token shaded by its score in a result of `analyze score --tokens all`,
// or by a feature's activation.
import { data, splitReadText } from "#data";
import { createButton, createElement, formatCount, getElement } from "#dom";
import { formatScalar } from "#scale";
import { updateState, view } from "#state";

const DIGITS = 3;

export function createToken(text, value, { shading, threshold }, isMarked) {
  const fraction = Math.min(1, Math.abs(value - shading.center) / shading.spread);
  const token = createElement(isMarked ? "mark" : "span", { title: formatScalar(value, DIGITS) }, text);
  token.classList.add("token", value < shading.center ? "low" : "high");
  token.classList.toggle("flagged", threshold !== null && value > Math.fround(threshold));
  token.style.setProperty("--opacity", `${Math.round(100 * fraction)}%`);
  return token;
}

function hasShading(point, { shading }) {
  return Boolean(shading?.prompts.includes(data.promptIndices[point]));
}

// Returns { text, caption, highestToken }, or null if the coloring has no scores for the tokens of this point's prompt.
export function createShadedText(point) {
  const { score } = view.coloring;
  if (!score || !hasShading(point, score)) return null;
  const { prompts, starts, ends, values, center } = score.shading;
  const { before, marked, after } = splitReadText(point, view.layer.tokens);
  const content = before + (marked ?? "") + after;
  const markedEnd = data.unit === "token" ? content.length - after.length : null;
  const prompt = data.promptIndices[point];
  const text = createElement("div", { className: "text", dir: "auto" });
  let [position, highest] = [0, null];
  for (let index = prompts.indexOf(prompt); prompts[index] === prompt; index++) {
    const [start, end] = [starts[index], ends[index]];
    if (position < start) text.append(content.slice(position, start));
    text.append(createToken(content.slice(start, end), values[index], score, end === markedEnd));
    if (!highest || values[index] > highest.value) highest = { value: values[index], token: text.lastChild };
    position = end;
  }
  text.append(content.slice(position));
  if (score.isFeature)
    return { text, caption: `${score.name} is active on the orange tokens.`, highestToken: highest.token };
  const sentences = [`Tokens are orange above the median score, ${formatScalar(center, DIGITS)}, and blue below.`];
  if (score.threshold !== null)
    sentences.push(`Those above the threshold, ${formatScalar(score.threshold, DIGITS)}, are underlined.`);
  return { text, caption: sentences.join(" "), highestToken: highest.token };
}

// For a point whose text is not shaded: the reason, or a button that selects a coloring that shades it.
export function createShadingHint(point, colorings) {
  const { shading, isFeature, values } = view.coloring.score ?? {};
  if (isFeature && !(values[point] > 0)) return null;
  if (shading && !shading.isComplete)
    return `Shading is limited to the ${formatCount(shading.promptCount, "prompt")} of highest score.`;
  const coloring = colorings.find(({ score }) => score && hasShading(point, score));
  const selectColoring = () => {
    updateState({ coloringKey: coloring.key });
    getElement("details").focus();
  };
  return coloring && createButton("link", selectColoring, "Shade tokens by score");
}
