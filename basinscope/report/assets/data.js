// Decodes the embedded data. A point is an index into the map's arrays: a prompt, or one of a prompt's tokens.

function decodeArrays(value) {
  if (value === null || typeof value !== "object" || typeof value[0] === "string") return value;
  if (value.typedArray) return new globalThis[value.typedArray](Uint8Array.fromBase64(value.base64).buffer);
  for (const key of Object.keys(value)) value[key] = decodeArrays(value[key]);
  return value;
}

const embedded = JSON.parse(document.getElementById("data").textContent);
export const data = decodeArrays(embedded);
export const pointCount = data.promptIndices.length;
export const allPoints = Array.from({ length: pointCount }, (_, point) => point);
const firstPoints = new Int32Array(data.ids.length);
for (const point of allPoints.toReversed()) firstPoints[data.promptIndices[point]] = point;

export function splitCoordinates(values) {
  return { x: values.subarray(0, values.length / 2), y: values.subarray(values.length / 2) };
}

export function getPointId(point) {
  const prompt = data.promptIndices[point];
  return data.unit === "prompt" ? data.ids[prompt] : `${data.ids[prompt]}:${point - firstPoints[prompt]}`;
}

export function isOutlier(layer, point) {
  return Number.isNaN(layer.layouts.pca[point]);
}

export function getPromptText(point) {
  return data.texts[data.promptIndices[point]];
}

export function getColumnValue(column, point) {
  return column.values[column.codes[data.promptIndices[point]]];
}

// Splits the text that the model was given at the characters that the vector was read from.
export function splitReadText(point, tokenChoice) {
  const spans = data.spans[tokenChoice];
  if (!spans) return { before: getPromptText(point), marked: null, after: "" };
  const wrapper = spans.wrappers[spans.wrapperCodes[data.promptIndices[point]]];
  const text = wrapper.join(getPromptText(point));
  const [start, end] = [spans.starts[point], spans.ends[point]];
  if (start < 0) return { before: text, marked: null, after: "" };
  return { before: text.slice(0, start), marked: text.slice(start, end), after: text.slice(end), isMean: spans.isMean };
}

export function getTokenText(point) {
  return splitReadText(point, "all").marked ?? "";
}

export function listNeighbors(layer, point) {
  const count = layer.neighbors.indices.length / pointCount;
  return [...layer.neighbors.indices.subarray(point * count, (point + 1) * count)].filter((other) => other >= 0);
}
