// Ranks points and groups by how well they match a query, ignoring case. A higher rank is a better match.
import { allPoints, data, getPointId, getTokenText } from "#data";

const [NO_MATCH, PARTIAL_MATCH, EXACT_MATCH, EXACT_ID_MATCH] = [0, 1, 2, 3];

let promptFields;
let tokenFields;
let lastSearch = { query: "", ranks: null };

export function normalizeText(text) {
  return text.normalize("NFC").toLowerCase().trim();
}

// `text` and `query` are normalized.
function rankText(text, query, exactRank = EXACT_MATCH) {
  if (text === query) return exactRank;
  return text.includes(query) ? PARTIAL_MATCH : NO_MATCH;
}

export function rankGroup({ value, name, title, keywords = [], lensTokens = [] }, query) {
  const rankAll = (texts, exactRank) => texts.map((text) => rankText(normalizeText(text ?? ""), query, exactRank));
  if (!query) return PARTIAL_MATCH;
  return Math.max(...rankAll([value, name, title], EXACT_ID_MATCH), ...rankAll([...keywords, ...lensTokens]));
}

function rankPrompts(query) {
  promptFields ??= [{ values: data.ids, exactRank: EXACT_ID_MATCH }, { values: data.texts }, ...data.columns].map(
    ({ values, codes, exactRank }) => ({ values: values.map(normalizeText), codes, exactRank }),
  );
  const ranks = new Uint8Array(data.ids.length);
  for (const { values, codes, exactRank } of promptFields) {
    const valueRanks = values.map((value) => rankText(value, query, exactRank));
    for (let prompt = 0; prompt < ranks.length; prompt++) {
      ranks[prompt] = Math.max(ranks[prompt], valueRanks[codes ? codes[prompt] : prompt]);
    }
  }
  return ranks;
}

// A token's id is `PROMPT:POSITION`. Only a query with a colon is compared with it, or "4" would match every prompt.
function rankToken(point, query) {
  tokenFields ??= allPoints.map((other) => [getPointId(other), getTokenText(other)].map(normalizeText));
  const [id, text] = tokenFields[point];
  return Math.max(query.includes(":") ? rankText(id, query, EXACT_ID_MATCH) : NO_MATCH, rankText(text, query));
}

// Returns each point's rank by its id, its text and every column, or null for an empty query.
export function rankPoints(rawQuery) {
  const query = normalizeText(rawQuery);
  if (!query) return null;
  if (query !== lastSearch.query) {
    const promptRanks = rankPrompts(query);
    const ranks = Uint8Array.from(data.promptIndices, (prompt, point) =>
      Math.max(promptRanks[prompt], data.unit === "token" ? rankToken(point, query) : NO_MATCH),
    );
    lastSearch = { query, ranks };
  }
  return lastSearch.ranks;
}
