// Puts the page together from the sections that the report has data for.

import { el } from "./dom.js";
import { report } from "./data.js";
import { redrawCharts } from "./chart.js";
import { summarySection } from "./summary.js";
import { findingsSection } from "./findings.js";
import { tradeoffSection } from "./tradeoff.js";
import { trendsSection } from "./trends.js";
import { mapSection } from "./layer_map.js";
import { formatsSection } from "./formats.js";
import { sizesSection } from "./sizes.js";
import { tableSection } from "./table.js";
import { onlyTensorSection, tensorDialog } from "./tensor.js";

function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  const isDark = () => (dataset.theme ? dataset.theme === "dark" : system.matches);
  const label = () => (isDark() ? "Light" : "Dark");
  function changed() {
    button.textContent = label();
    redrawCharts();
  }
  function onclick() {
    dataset.theme = isDark() ? "light" : "dark";
    changed();
  }
  const button = el("button", { onclick, title: "Switch between light and dark" }, label());
  system.addEventListener("change", changed);
  return button;
}

const { tensorCount } = report.table;
const sections = [
  ["Summary", summarySection()],
  ["Findings", findingsSection()],
  ["Tensor", tensorCount === 1 && onlyTensorSection()],
  ["Trade-off", report.tradeoff && tradeoffSection()],
  ["Trends", report.trends && trendsSection()],
  ["Layers", report.map && mapSection()],
  ["Formats", (report.spread || report.totals.rows.length > 0) && formatsSection()],
  ["Size", report.sizes && sizesSection()],
  ["Tensors", tensorCount > 1 && tableSection()],
].filter(([, node]) => node);

const links = sections.map(([label, node]) => el("li", el("a", { href: `#${node.id}` }, label)));
const bar = el(
  "div",
  el("strong", `fpq ${report.heading.command}`),
  el("ul", links),
  themeButton(),
);
document.getElementById("waiting").replaceWith(
  el("nav", bar),
  el(
    "main",
    sections.map(([, node]) => node),
  ),
);
redrawCharts();
sections.find(([, node]) => `#${node.id}` === location.hash)?.[1].scrollIntoView();
if (tensorCount > 1) tensorDialog();
