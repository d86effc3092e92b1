// Writes rows as `--csv` does: RFC 4180, with an apostrophe before any cell that a spreadsheet would evaluate.
import { downloadFile } from "#dom";

// Unlike Python's, JavaScript's \s lacks the separators U+001C to U+001F and U+0085, so this skips all controls.
const FORMULA = /^[\s\p{Cc}]*[=+\-@]/u;
const NUMBER = /^ *[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity) *$/i;
const BYTE_ORDER_MARK = "\ufeff"; // Excel needs it to read UTF-8

function formatCell(text) {
  const cell = FORMULA.test(text) && !NUMBER.test(text) ? `'${text}` : text;
  // Semicolons and tabs are quoted too, since some spreadsheets split unquoted cells at them.
  return /[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell;
}

export function downloadCsv(fileName, fields, points) {
  const formatRow = (cells) => `${cells.map(formatCell).join(",")}\r\n`;
  const rows = points.map((point) => formatRow(fields.map(({ getText, getFullText = getText }) => getFullText(point))));
  downloadFile(fileName, "text/csv", [BYTE_ORDER_MARK, formatRow(fields.map(({ name }) => name)), rows.join("")]);
}
