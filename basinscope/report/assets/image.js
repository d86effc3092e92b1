// Saves the map as a PNG with its names, legend and caption. They are drawn on a canvas, so Plotly gets no user's text.
import { createElement, downloadFile, formatNumber, getElement, truncateMiddle } from "#dom";
import { state, view } from "#state";

const SCALE = 2;
const [MARGIN, LINE_HEIGHT, SWATCH_WIDTH] = [12, 18, 18]; // in pixels
const FONT = "13px system-ui, sans-serif";
const MAX_LEGEND_ENTRIES = 100;
const MAX_TITLE_LENGTH = 48;

// The groups that have a match on the map, in the legend's order.
function listLegendLines(ink) {
  const shownPoints = view.matches.filter((point) => !Number.isNaN(view.x[point]));
  const pointsByGroup = Map.groupBy(shownPoints, view.grouping.getGroup);
  const groups = view.grouping.groups.filter((group) => pointsByGroup.has(group));
  const lines = groups.slice(0, MAX_LEGEND_ENTRIES).map((group) => ({
    text: `${truncateMiddle(group.title, MAX_TITLE_LENGTH)} (${formatNumber(pointsByGroup.get(group).length)})`,
    glyph: group.style.glyph,
    color: group.style[state.theme],
  }));
  const createLine = (text) => ({ text, glyph: "", color: ink });
  if (lines.length < groups.length) lines.push(createLine(`and ${formatNumber(groups.length - lines.length)} more`));
  return [createLine(truncateMiddle(view.coloring.description, MAX_TITLE_LENGTH)), ...lines];
}

function drawMapLabels(context, map) {
  const origin = map.getBoundingClientRect();
  context.save();
  Object.assign(context, { textAlign: "center", lineWidth: 3, lineJoin: "round" });
  for (const label of document.querySelectorAll("#labels span")) {
    const { x, y, width, height } = label.getBoundingClientRect();
    const { fontWeight, fontSize, fontFamily } = getComputedStyle(label);
    const position = [x + width / 2 - origin.x, y + height / 2 - origin.y];
    context.font = `${fontWeight} ${fontSize} ${fontFamily}`;
    context.strokeText(label.textContent, ...position);
    context.fillText(label.textContent, ...position);
  }
  context.restore();
}

export async function downloadMapImage(map) {
  const { clientWidth: width, clientHeight: height } = map;
  const image = createElement("img", { src: await Plotly.toImage(map, { width, height, scale: SCALE }) });
  await image.decode();
  const { color: ink, backgroundColor } = getComputedStyle(document.body);
  const lines = listLegendLines(ink);
  const caption = getElement("caption").firstChild.textContent;
  const canvas = createElement("canvas");
  const context = Object.assign(canvas.getContext("2d"), { font: FONT });
  const rowCount = Math.floor((height - MARGIN) / LINE_HEIGHT);
  const columnWidth = Math.max(...lines.map(({ text }) => context.measureText(text).width)) + SWATCH_WIDTH + MARGIN;
  canvas.width = SCALE * (width + MARGIN + Math.ceil(lines.length / rowCount) * columnWidth);
  canvas.height = SCALE * (height + LINE_HEIGHT + MARGIN);

  Object.assign(context, { font: FONT, textBaseline: "middle", fillStyle: backgroundColor });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.scale(SCALE, SCALE);
  context.drawImage(image, 0, 0, width, height);
  Object.assign(context, { fillStyle: ink, strokeStyle: backgroundColor });
  drawMapLabels(context, map);
  context.fillText(caption, MARGIN, height + MARGIN);
  lines.forEach(({ text, glyph, color }, index) => {
    const x = width + MARGIN + Math.floor(index / rowCount) * columnWidth;
    const y = MARGIN + (index % rowCount) * LINE_HEIGHT;
    context.fillStyle = color;
    context.fillText(glyph, x, y);
    context.fillStyle = ink;
    context.fillText(text, x + (glyph ? SWATCH_WIDTH : 0), y);
  });
  canvas.toBlob((blob) => downloadFile("map.png", blob.type, [blob]));
}
