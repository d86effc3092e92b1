// Finds the prompts whose id, text or value in any column contains a query, ignoring case.
import { data } from "#data";

let searchIndex;
let lastSearch = { query: "", isMatch: null };

function normalizeText(text) {
  return text.normalize("NFC").toLowerCase();
}

// Returns a mask over the prompts, or null for an empty query.
export function searchPrompts(rawQuery) {
  const query = normalizeText(rawQuery.trim());
  if (!query) return null;
  if (query === lastSearch.query) return lastSearch.isMatch;
  searchIndex ??= [{ values: data.ids }, { values: data.texts }, ...data.columns].map(({ values, codes }) => ({
    values: values.map(normalizeText),
    codes,
  }));
  const isMatch = new Uint8Array(data.ids.length);
  for (const { values, codes } of searchIndex) {
    const isValueMatch = values.map((value) => value.includes(query));
    for (let prompt = 0; prompt < isMatch.length; prompt++) {
      if (isValueMatch[codes ? codes[prompt] : prompt]) isMatch[prompt] = 1;
    }
  }
  lastSearch = { query, isMatch };
  return isMatch;
}
