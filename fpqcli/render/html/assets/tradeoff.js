// A plan among the others that could have been chosen.

import { el, section } from "./dom.js";
import { report } from "./data.js";
import { valueAxis } from "./axes.js";
import { chart, colour } from "./chart.js";

export function tradeoffSection() {
  const points = report.tradeoff;
  const chosen = points.filter((point) => point.chosen);
  const damage = valueAxis(
    { heading: "predicted damage" },
    points.map((point) => point.damage),
  );
  const placed = (own) => ({ x: own.map((p) => p.bits), y: own.map((p) => p.damage) });
  const build = () => ({
    traces: [
      {
        ...placed(points),
        mode: points.length > 60 ? "lines" : "lines+markers",
        line: { color: colour("soft"), width: 2 },
        marker: { size: 6 },
      },
      {
        ...placed(chosen),
        mode: "markers+text",
        text: "this plan",
        textposition: "top right",
        textfont: { color: colour("ink"), size: 13 },
        cliponaxis: false,
        marker: { size: 14, color: colour("ink"), line: { color: colour("panel"), width: 2 } },
      },
    ],
    layout: {
      height: 320,
      margin: { r: 64, t: 24 },
      xaxis: { title: "bits per element" },
      yaxis: { ...damage, rangemode: "tozero", zeroline: true, zerolinecolor: colour("line") },
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const point = [points, chosen][curveNumber][pointNumber];
    return [
      point.chosen ? "This plan" : "Another plan",
      ...point.figures.map((f) => `${f.heading} ${f.text}`),
    ];
  }
  return section(
    "tradeoff",
    "Size against damage",
    null,
    chart("Predicted damage against bits per element", build, describe),
    el(
      "p.note",
      "The curve is the least damage that each budget allows. Where it flattens, more bits buy little.",
    ),
  );
}
