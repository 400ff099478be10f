// Light and dark: the button that switches and remembers the choice, and the look on paper.

import { el, withStorage } from "./dom.js";
import { redrawCharts } from "./chart.js";

const THEME_KEY = "fpq-theme";

export function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const kept = withStorage(() => localStorage.getItem(THEME_KEY));
  if (kept) dataset.theme = kept;
  const isDark = () => (dataset.theme ? dataset.theme === "dark" : system.matches);
  const label = () => (isDark() ? "Light" : "Dark");
  function changed() {
    button.textContent = label();
    redrawCharts();
  }
  function onclick() {
    dataset.theme = isDark() ? "light" : "dark";
    withStorage(() => localStorage.setItem(THEME_KEY, dataset.theme));
    changed();
  }
  const button = el("button", { onclick, title: "Switch between light and dark" }, label());
  system.addEventListener("change", changed);
  return button;
}

/** Paper is light and narrower than a screen, and a chart does not follow either by itself. */
export function prepareForPrinting() {
  function lay(isPrinting) {
    document.documentElement.classList.toggle("printing", isPrinting);
    redrawCharts();
  }
  addEventListener("beforeprint", () => lay(true));
  addEventListener("afterprint", () => lay(false));
  matchMedia("print").addEventListener("change", ({ matches }) => lay(matches));
}
