// The fields of a point, which the table, its CSV and the details all show.
import { listColorings } from "#colorings";
import { data, getColumnValue, getPointId, getPromptText, getTokenText } from "#data";
import { createExcerpt } from "#dom";
import { formatScalar } from "#scale";

const FLOAT32_DIGITS = 7;

function createNumberField(name, values, getDigits) {
  return {
    name,
    getText: (point) => formatScalar(values[point], getDigits()),
    getFullText: (point) => formatScalar(values[point], FLOAT32_DIGITS),
    getNumber: (point) => values[point],
  };
}

// A field has `getText(point)`, and a numeric one has `getNumber(point)`. `getFullText` replaces a rounded text in the CSV.
// `coloringKey` names its groups. `isText` marks those that the details show as the point's heading and text.
export function listFields(layer) {
  const fields = [
    { name: "id", getText: getPointId, isText: true },
    { name: "text", getText: getPromptText, createContent: createExcerpt, isText: true },
  ];
  if (data.unit === "token") fields.push({ name: "token", getText: getTokenText, isText: true });
  for (const column of data.columns.filter(({ name }) => name !== "id" && name !== "text")) {
    const getText = (point) => getColumnValue(column, point);
    const getNumber = column.numbers && ((point) => column.numbers[column.codes[data.promptIndices[point]]]);
    fields.push({
      name: column.name,
      getText,
      getNumber,
      coloringKey: column.isAnalysisColumn && `column:${column.name}`,
    });
  }
  if (layer.basins) {
    const field = createNumberField(`basin at layer ${layer.name}`, layer.basins.labels, () => FLOAT32_DIGITS);
    fields.push({ ...field, coloringKey: "basin" });
  }
  for (const { score, title, getGrouping } of listColorings(layer).filter(({ score }) => score)) {
    const suffix = layer.scores.includes(score) && score.tokens === layer.tokens ? "" : ` (${score.tokens})`;
    const name = score.isFeature ? title : `score of ${score.name} at layer ${score.layer}${suffix}`;
    const field = createNumberField(name, score.values, () => getGrouping().digits);
    if (!fields.some((other) => other.name === name)) fields.push(field);
  }
  return fields;
}
