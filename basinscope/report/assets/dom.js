// Builds elements. Users' text only ever becomes a text node: it is never parsed as HTML, and Plotly never gets it.
import { data, splitReadText } from "#data";

const MAX_EXCERPT_LENGTH = 300;
const TOKEN_CONTEXT_LENGTH = 40;
const NUMBER_FORMAT = new Intl.NumberFormat("en");
const DOWNLOAD_TIMEOUT_MS = 60_000;

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function createButton(className, onclick, ...children) {
  return createElement("button", { type: "button", className, onclick }, ...children);
}

export function createSwatch({ color, glyph }) {
  const swatch = createElement("span", { className: "swatch", ariaHidden: "true" }, glyph);
  swatch.style.color = color;
  return swatch;
}

export function formatNumber(number) {
  return NUMBER_FORMAT.format(number);
}

export function formatCount(count, noun = data.unit) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatTokens(tokens) {
  return tokens.map((token) => JSON.stringify(token)).join(" ");
}

function createText({ before, marked, after, isMean }) {
  let className = marked?.startsWith("\n") ? "newline" : "";
  if (isMean) className = "mean";
  const mark = marked === null ? null : createElement("mark", { className }, marked);
  return createElement("div", { className: "text", dir: "auto" }, before, mark, after);
}

export function createMarkedText(point, tokenChoice) {
  return createText(splitReadText(point, tokenChoice));
}

// The start of a prompt as typed, or a token in its context.
export function createExcerpt(point) {
  if (data.unit === "prompt") {
    const { before } = splitReadText(point, null);
    return createText({ before: truncateEnd(before, MAX_EXCERPT_LENGTH), marked: null, after: "" });
  }
  const { before, marked, after } = splitReadText(point, "all");
  const context = before.length > TOKEN_CONTEXT_LENGTH ? `…${before.slice(-TOKEN_CONTEXT_LENGTH)}` : before;
  return createText({ before: context.toWellFormed(), marked, after: truncateEnd(after, TOKEN_CONTEXT_LENGTH) });
}

export function truncateEnd(text, maxLength) {
  return text.length > maxLength ? `${text.slice(0, maxLength).toWellFormed()}…` : text;
}

// For names, which often differ only at their ends.
export function truncateMiddle(text, maxLength) {
  const half = Math.floor(maxLength / 2);
  return text.length > maxLength ? `${text.slice(0, half)}…${text.slice(1 - half)}`.toWellFormed() : text;
}

export function downloadFile(fileName, type, parts) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_TIMEOUT_MS);
}
