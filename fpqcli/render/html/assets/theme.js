// The button that switches between light and dark, and remembers the choice.

import { el } from "./dom.js";
import { redrawCharts } from "./chart.js";

const THEME_KEY = "fpq-theme";

/** A browser may refuse storage to a file, and the choice then lasts until the page is closed. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const kept = withStorage((storage) => storage.getItem(THEME_KEY));
  if (kept) dataset.theme = kept;
  const isDark = () => (dataset.theme ? dataset.theme === "dark" : system.matches);
  const label = () => (isDark() ? "Light" : "Dark");
  function changed() {
    button.textContent = label();
    redrawCharts();
  }
  function onclick() {
    dataset.theme = isDark() ? "light" : "dark";
    withStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
    changed();
  }
  const button = el("button", { onclick, title: "Switch between light and dark" }, label());
  system.addEventListener("change", changed);
  return button;
}
