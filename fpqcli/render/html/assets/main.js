// Puts the page together from the sections that the report has data for.

import { el } from "./dom.js";
import { report } from "./data.js";
import { redrawCharts } from "./chart.js";
import { summarySection } from "./summary.js";
import { findingsSection } from "./findings.js";
import { changesSection } from "./changes.js";
import { driftSection, positionsSection, qualitySection } from "./quality.js";
import { damageSection } from "./damage.js";
import { recipesSection } from "./recipes.js";
import { tradeoffSection } from "./tradeoff.js";
import { trendsSection } from "./trends.js";
import { mapSection } from "./layer_map.js";
import { formatsSection } from "./formats.js";
import { sizesSection } from "./sizes.js";
import { tableSection } from "./table.js";
import { addressNotice, showOnlyTensor, tensorDialog } from "./tensor_panel.js";
import { prepareForPrinting, themeButton } from "./theme.js";

const { tensorCount } = report.table;
const onlyTensor = tensorCount === 1 && el("section.panel", { id: "tensor" });
const sections = [
  ["Summary", summarySection(report.changes && changesSection())],
  ["Trends", report.trends && trendsSection()],
  ["Findings", findingsSection()],
  ["Recipes", report.recipes && recipesSection()],
  ["Quality", report.quality && qualitySection()],
  ["Drift", report.quality && driftSection()],
  ["Positions", report.quality && positionsSection()],
  ["Damage", report.quality && damageSection()],
  ["Tensor", onlyTensor],
  ["Trade-off", report.tradeoff && tradeoffSection()],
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
    addressNotice,
    sections.map(([, node]) => node),
  ),
);
redrawCharts();
prepareForPrinting();
const anchor = location.hash.startsWith("#trend=") ? "#trends" : location.hash;
sections.find(([, node]) => `#${node.id}` === anchor)?.[1].scrollIntoView();
if (onlyTensor) showOnlyTensor(onlyTensor);
if (tensorCount > 1) tensorDialog();
