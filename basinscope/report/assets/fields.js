// The fields of a point, which the table, its CSV and the details all show.
import { formatScalar, parseNumber } from "#colorings";
import { data, getColumnValue, getPointId, getPromptText, splitReadText } from "#data";
import { createExcerpt } from "#dom";

// A field has `getText(point)`, and a numeric one has `getNumber(point)`. `coloringKey` names its groups.
// `isText` marks those that the details show as the point's heading and text.
export function listFields(layer) {
  const fields = [
    { name: "id", getText: getPointId, isText: true },
    { name: "text", getText: getPromptText, createContent: createExcerpt, isText: true },
  ];
  if (data.unit === "token")
    fields.push({ name: "token", getText: (point) => splitReadText(point, "all").marked ?? "", isText: true });
  for (const column of data.columns.filter(({ name }) => name !== "id" && name !== "text")) {
    const getText = (point) => getColumnValue(column, point);
    const getNumber = column.isNumeric || column.isAnalysisColumn ? (point) => parseNumber(getText(point)) : null;
    fields.push({
      name: column.name,
      getText,
      getNumber,
      coloringKey: column.isAnalysisColumn && `column:${column.name}`,
    });
  }
  const createLayerField = (name, values) => ({
    name: `${name} at layer ${layer.name}`,
    getText: (point) => formatScalar(values[point]),
    getNumber: (point) => values[point],
  });
  if (layer.basins) fields.push({ ...createLayerField("basin", layer.basins.labels), coloringKey: "basin" });
  return [...fields, ...layer.scores.map(({ name, values }) => createLayerField(`score of ${name}`, values))];
}
