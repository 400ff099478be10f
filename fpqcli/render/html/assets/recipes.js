// What each training recipe does to the loss and the gradient, and which layers to keep wide.

import { el, figureTable, section } from "./dom.js";
import { report } from "./data.js";

export const ruleBlock = ({ title, text }) =>
  el("div.stack", el("h3", title), el("code.rules", text));

export function recipesSection() {
  const { heads, rows, rules } = report.recipes;
  return section(
    "recipes",
    "Recipes",
    null,
    figureTable("Recipes", heads, rows),
    el(
      "p.note",
      "Cosine and gain hold one batch's gradient against the exact one. In the sum over the " +
        "batches, noise averages out and bias does not. Noise is the variance that quantization " +
        "adds, over that between batches.",
      rules.length > 0 && " The rules below keep the layers that do most harm in high precision.",
    ),
    rules.map(ruleBlock),
  );
}
