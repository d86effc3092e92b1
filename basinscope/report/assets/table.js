// The table of the points that pass every filter, one page at a time. The arrow keys move through all pages.
import { downloadCsv } from "#csv";
import { createButton, createElement, createSwatch, formatNumber, getElement, truncateEnd } from "#dom";
import { listFields } from "#fields";
import { FILTER_KEYS, state, subscribe, updateState, view } from "#state";

const PAGE_SIZE = 50;
const MAX_CELL_LENGTH = 200;
const ROW_STEPS = {
  ArrowDown: 1,
  ArrowUp: -1,
  PageDown: PAGE_SIZE,
  PageUp: -PAGE_SIZE,
  Home: -Infinity,
  End: Infinity,
};

const table = getElement("prompts");
const body = table.tBodies[0];
const collator = new Intl.Collator("en", { numeric: true });
let fields = [];
let points = [];
let pageStart = 0;
let shownRanks = null;
let sortOrder = null; // { fieldIndex, sign }

function sortPoints() {
  const field = fields[sortOrder?.fieldIndex];
  const ranks = view.searchRanks;
  if (!field) return ranks ? view.matches.toSorted((a, b) => ranks[b] - ranks[a]) : view.matches;
  const { sign } = sortOrder;
  const compare = field.getNumber
    ? (a, b) => Number.isNaN(a) - Number.isNaN(b) || sign * ((a > b) - (a < b))
    : (a, b) => sign * collator.compare(a, b);
  const entries = view.matches.map((point) => ({ point, key: (field.getNumber ?? field.getText)(point) }));
  return entries.sort((a, b) => compare(a.key, b.key)).map(({ point }) => point);
}

// Cycles through ascending, descending and the store's order.
function cycleSortOrder(fieldIndex) {
  const sign = sortOrder?.fieldIndex === fieldIndex ? sortOrder.sign : 0;
  sortOrder = sign < 0 ? null : { fieldIndex, sign: sign ? -1 : 1 };
  renderTable();
}

function createHeaderCell({ name }, fieldIndex) {
  const cell = createElement(
    "th",
    { scope: "col" },
    createButton("", () => cycleSortOrder(fieldIndex), name),
  );
  if (sortOrder?.fieldIndex === fieldIndex) cell.ariaSort = sortOrder.sign > 0 ? "ascending" : "descending";
  return cell;
}

function createRow(point) {
  const activate = () => updateState({ activePoint: point, hoveredPoint: null });
  const cells = fields.map(({ getText, createContent }) => {
    if (createContent) return createElement("td", { className: "prompt" }, createContent(point));
    const text = createElement("div", { className: "text", dir: "auto" }, truncateEnd(getText(point), MAX_CELL_LENGTH));
    return createElement("td", {}, text);
  });
  const swatch = createElement("td", {}, createSwatch(view.grouping.getGroup(point).style));
  return createElement("tr", { onfocus: activate, onclick: activate }, swatch, ...cells);
}

function showPage(rowIndex) {
  pageStart = rowIndex - (rowIndex % PAGE_SIZE);
  const pageEnd = Math.min(points.length, pageStart + PAGE_SIZE);
  body.replaceChildren(...points.slice(pageStart, pageEnd).map(createRow));
  table.parentElement.scrollTop = 0;
  const range = `${formatNumber(pageStart + 1)}–${formatNumber(pageEnd)}`;
  getElement("page").textContent = `${range} of ${formatNumber(points.length)}`;
  getElement("pager").hidden = points.length <= PAGE_SIZE;
  getElement("previous-page").disabled = pageStart === 0;
  getElement("next-page").disabled = pageEnd === points.length;
  markActiveRow();
}

// One row is in the tab order: the active point's, or else the first.
function markActiveRow() {
  const activeRow = body.rows[points.indexOf(state.activePoint) - pageStart];
  for (const row of body.rows) {
    row.ariaSelected = String(row === activeRow);
    row.tabIndex = row === (activeRow ?? body.rows[0]) ? 0 : -1;
  }
  if (activeRow && activeRow !== document.activeElement) {
    table.parentElement.scrollTop = activeRow.offsetTop - table.tHead.offsetHeight;
  }
}

function revealActivePoint() {
  const rowIndex = points.indexOf(state.activePoint);
  if (rowIndex >= 0 && !body.rows[rowIndex - pageStart]) showPage(rowIndex);
  else markActiveRow();
}

// Replacing a focused heading or row would move the focus to the page, so its replacement gets it.
function renderTable() {
  const listHeadings = () => [...table.tHead.querySelectorAll("button")];
  const focusedHeadingIndex = listHeadings().indexOf(document.activeElement);
  const hasFocusedRow = body.contains(document.activeElement);
  const isNewSearch = view.searchRanks && view.searchRanks !== shownRanks; // it starts at the best match
  shownRanks = view.searchRanks;
  fields = listFields(view.layer);
  points = sortPoints();
  const swatchHeader = createElement("th", { scope: "col", ariaLabel: "color" });
  table.tHead.replaceChildren(createElement("tr", {}, swatchHeader, ...fields.map(createHeaderCell)));
  getElement("download").disabled = !points.length;
  const rowIndex = isNewSearch ? 0 : Math.max(0, points.indexOf(state.activePoint));
  showPage(rowIndex);
  if (isNewSearch) table.parentElement.scrollTop = 0;
  listHeadings()[focusedHeadingIndex]?.focus();
  if (hasFocusedRow) focusRow(rowIndex);
}

function turnPage(step, otherButtonId) {
  const button = document.activeElement;
  showPage(pageStart + step);
  if (button.disabled) getElement(otherButtonId).focus();
}

export function focusRow(requestedIndex) {
  const rowIndex = Math.max(0, Math.min(points.length - 1, requestedIndex));
  if (!body.rows[rowIndex - pageStart]) showPage(rowIndex);
  const row = body.rows[rowIndex - pageStart];
  row?.focus({ preventScroll: true });
  row?.scrollIntoView({ block: "nearest" });
}

export function initializeTable() {
  subscribe(["layerIndex", "coloringKey", ...FILTER_KEYS], renderTable);
  subscribe(["activePoint"], revealActivePoint);
  body.onkeydown = (event) => {
    if (!(event.key in ROW_STEPS)) return;
    event.preventDefault();
    focusRow(pageStart + event.target.closest("tr").sectionRowIndex + ROW_STEPS[event.key]);
  };
  getElement("previous-page").onclick = () => turnPage(-PAGE_SIZE, "next-page");
  getElement("next-page").onclick = () => turnPage(PAGE_SIZE, "previous-page");
  getElement("download").onclick = () => downloadCsv("prompts.csv", fields, points);
}
