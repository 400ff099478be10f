// A plan among the others that could have been chosen.

import { el, section } from "./dom.js";
import { report } from "./data.js";
import { chart, colour, spansDecades } from "./chart.js";

export function tradeoffSection() {
  const points = report.tradeoff;
  const chosen = points.filter((point) => point.chosen);
  const isLog = spansDecades(points.map((point) => point.damage));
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
        marker: { size: 14, color: colour("link"), line: { color: colour("panel"), width: 2 } },
      },
    ],
    layout: {
      height: 320,
      margin: { l: 8, r: 60, t: 20, b: 8 },
      xaxis: { title: "bits per element" },
      yaxis: { title: "predicted damage", type: isLog ? "log" : "linear", rangemode: "tozero" },
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const point = [points, chosen][curveNumber][pointNumber];
    return [point.chosen ? "This plan" : "Another plan", ...point.figures.map((f) => f.join(" "))];
  }
  return section(
    "tradeoff",
    "Size against damage",
    null,
    chart("Predicted damage against bits per element", build, describe),
    el("p.note", "Each point is a plan for another budget. Where the curve flattens, more bits buy little."),
  );
}
