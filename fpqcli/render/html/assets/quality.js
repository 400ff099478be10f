// How much worse each variant of a model is, and how its error grows from block to block.

import { el, figureTable, section } from "./dom.js";
import { caseSwatch, report, series } from "./data.js";
import { escaped, valueAxis } from "./axes.js";
import { chart, colour } from "./chart.js";

const variantColour = ({ name }) => colour(series(report.cases.indexOf(name)));
export const variantSwatch = ({ name }) => caseSwatch(report.cases.indexOf(name));

function qualityChart({ variants, floor, floorText }) {
  const drawn = variants.filter(({ kl }) => kl !== null);
  const bits = drawn.map((variant) => variant.bits);
  const ends = [Math.min(...bits) - 0.5, Math.max(...bits) + 0.5];
  const levels = [floor, ...drawn.map(({ kl }) => kl)];
  const point = (variant) => ({
    x: [variant.bits],
    y: [variant.kl],
    error_y: { array: [variant.stderr], color: variantColour(variant), width: 7 },
    mode: "markers+text",
    text: `  ${escaped(variant.name)}`,
    textposition: "middle right",
    cliponaxis: false,
    marker: { size: 8, color: variantColour(variant) },
  });
  const build = () => ({
    traces: [
      ...drawn.map(point),
      {
        x: ends,
        y: [floor, floor],
        mode: "lines+text",
        text: [`noise floor ${floorText}`, ""],
        textposition: "top right",
        hoverinfo: "skip",
        line: { color: colour("soft"), width: 1.5, dash: "dash" },
      },
    ],
    layout: {
      height: 300,
      margin: { r: 48, t: 14 },
      xaxis: { title: "bits per weight", range: ends },
      yaxis: { ...valueAxis({ heading: "KL, lower is better" }, levels), rangemode: "tozero" },
    },
  });
  const describe = ({ curveNumber: n }) => [
    drawn[n].name,
    ...drawn[n].figures.map(({ heading, text }) => `${heading} ${text}`),
  ];
  return drawn.length > 0 && chart("KL against bits per weight", build, describe);
}

export function qualitySection() {
  const { variants, floorText, perplexity } = report.quality;
  const line = (variant) => [variantSwatch(variant), ...variant.figures.map(({ text }) => text)];
  return section(
    "quality",
    "Quality against size",
    null,
    qualityChart(report.quality),
    el(
      "p.note",
      "KL is how far a variant's next-token predictions are from the original's, and a bar is one " +
        "standard error each way. The noise floor is what running the original in bf16 does by " +
        `itself: ${floorText}. The original's perplexity is ${perplexity}.`,
    ),
    figureTable("Variants", [{ heading: "variant" }, ...variants[0].figures], variants.map(line)),
  );
}

export function driftSection() {
  const { variants } = report.quality;
  const { blocks } = variants[0].drift;
  const build = () => ({
    traces: variants.map((variant) => ({
      x: variant.drift.blocks,
      y: variant.drift.values,
      mode: "lines+markers",
      line: { color: variantColour(variant), width: 2 },
      marker: { size: 5 },
    })),
    layout: {
      height: 260,
      xaxis: { title: "after block", tickvals: blocks.length <= 12 ? blocks : undefined },
      yaxis: { title: "SQNR dB" },
    },
  });
  function describe({ curveNumber, pointNumber: n }) {
    const { name, drift } = variants[curveNumber];
    return [name, `after block ${drift.blocks[n]}, SQNR dB ${drift.text[n]}`];
  }
  return section(
    "drift",
    "Drift by block",
    el("div.legend", variants.map(variantSwatch)),
    chart("SQNR of the hidden state after each block", build, describe),
    el(
      "p.note",
      "How close the hidden state stays to the original's. Higher is closer, and a sharp fall " +
        "shows a block that does harm.",
      variants.some(({ drift }) => drift.values.includes(null)) &&
        " A block with no point is exact, or gives NaN or Inf.",
    ),
  );
}
