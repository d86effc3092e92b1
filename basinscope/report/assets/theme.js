// Follows the system's light or dark theme, until the reader switches it.
import { getElement } from "#dom";
import { state, subscribe, updateState } from "#state";

export function initializeTheme() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const getOtherTheme = () => (state.theme === "dark" ? "light" : "dark");
  prefersDark.onchange = () => updateState({ theme: prefersDark.matches ? "dark" : "light" });
  prefersDark.onchange();
  subscribe(["theme"], () => {
    document.documentElement.dataset.theme = state.theme;
    getElement("theme").textContent = getOtherTheme() === "dark" ? "Dark theme" : "Light theme";
  });
  getElement("theme").onclick = () => updateState({ theme: getOtherTheme() });
}
