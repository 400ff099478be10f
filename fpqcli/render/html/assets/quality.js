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
  const paired = drawn.filter(({ stored }) => stored?.mean != null);
  const levels = [floor, ...drawn.map(({ kl }) => kl), ...paired.map(({ stored }) => stored.mean)];
  const step = (ends[1] - ends[0]) / 12;
  const point = (variant, x, kl, stderr, label, side, symbol = "circle") => ({
    x: [x],
    y: [kl],
    error_y: { array: [stderr], color: variantColour(variant), width: 7 },
    mode: "markers+text",
    text: `  ${escaped(label)}  `,
    textposition: side,
    cliponaxis: false,
    marker: { size: 8, color: variantColour(variant), symbol },
  });
  // A server has the size of its checkpoint. To the left of that are both on the server's tokens.
  const own = (v) =>
    v.stored
      ? point(v, v.bits - step, v.kl, v.stderr, v.name, "middle left")
      : point(v, v.bits, v.kl, v.stderr, v.name, "middle right");
  const onServedTokens = ({ bits, stored: { mean, stderr } }) => ({
    ...point(variants[0], bits - step / 2, mean, stderr, "", "top center", "circle-open"),
    hoverinfo: "skip",
  });
  const build = () => ({
    traces: [
      ...drawn.map(own),
      ...paired.map(onServedTokens),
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
  const { variants, floorText, perplexity, served } = report.quality;
  const line = (v) => [variantSwatch(v), v.quantized, ...v.figures.map(({ text }) => text)];
  const heads = [{ heading: "variant" }, { heading: "quantized" }, ...variants[0].figures];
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
    served !== "" && el("p", served, " The open point is the checkpoint on the server's tokens."),
    figureTable("Variants", heads, variants.map(line)),
  );
}

/** The variants that fpq ran itself. A server shows nothing of its layers. */
export const ownVariants = () => report.quality.variants.filter(({ stored }) => !stored);

export function positionsSection() {
  const variants = ownVariants().filter(({ positions }) => positions.length > 1);
  const levels = variants.flatMap(({ positions }) => positions.map(([, , kl]) => kl));
  const build = () => ({
    traces: variants.map((variant) => ({
      x: variant.positions.map((_, n) => n),
      y: variant.positions.map(([, , kl]) => kl),
      mode: "lines+markers",
      line: { color: variantColour(variant), width: 2 },
      marker: { size: 5 },
    })),
    layout: {
      height: 240,
      xaxis: {
        title: "up to token",
        tickvals: variants[0].positions.map((_, n) => n),
        ticktext: variants[0].positions.map(([, last]) => String(last + 1)),
      },
      yaxis: { ...valueAxis({ heading: "KL" }, levels), rangemode: "tozero" },
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const { name, positions } = variants[curveNumber];
    const [first, last, , text] = positions[pointNumber];
    return [name, `positions ${first} to ${last}, KL ${text}`];
  }
  const legend = el("div.legend", variants.map(variantSwatch));
  const drawing = () => chart("Mean KL by position in the sequence", build, describe);
  return variants.length > 0 && section("positions", "KL by position", legend, drawing());
}

export function driftSection() {
  const variants = ownVariants();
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
    variants.map(({ drift }) => drift.words !== "" && el("p", drift.words)),
    el(
      "p.note",
      "How close the hidden state stays to the original's. Higher is closer, and a sharp fall " +
        "shows a block that does harm.",
      variants.some(({ drift }) => drift.values.includes(null)) &&
        " A block with no point is exact, or gives NaN or Inf.",
    ),
  );
}
