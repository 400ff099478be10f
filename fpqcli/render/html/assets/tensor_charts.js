// A tensor's scales, and the map of its block error.

import { brief, commas, counted, el, ramp } from "./dom.js";
import { chart, colour, heatScale } from "./chart.js";

/** How Python writes a cell: its steps below the worst, from this character on. */
const FIRST_CELL = "(".charCodeAt(0);
const EXACT_CELL = "~";
/** Less than a decade between the best cell and the worst is noise. */
const LEAST_MAP_SPAN_DB = 10;

export function scaleHistogram({ scales, counts, binned }, tone) {
  const heading = el("figcaption", el("h3", "Block scales"));
  const total = counts.reduce((a, b) => a + b, 0);
  if (!total) return el("figure.stack", heading, el("p.note", "Every block decodes to zeros."));
  const octaves = scales.map((text) => Math.log2(Math.max(Number(text), 2 ** -149)));
  const gap = Math.min(
    1,
    ...octaves
      .slice(1)
      .map((x, n) => x - octaves[n])
      .filter((d) => d > 0),
  );
  const [low, high] = [Math.floor(octaves[0] - 0.5), Math.ceil(octaves.at(-1) + 0.5)];
  function build(width) {
    const every = Math.ceil((high - low + 1) / (width / 80));
    const tickvals = Array.from({ length: high - low + 1 }, (_, n) => low + n).filter(
      (n) => n % every === 0,
    );
    const barWidth = Math.max(0.85 * gap, (high - low) / 300);
    // Counts are on a log axis that starts below 1, so that a single stray block has a bar.
    const top = Math.log10(Math.max(...counts, 10)) + 0.1;
    return {
      traces: [
        { type: "bar", x: octaves, y: counts, width: barWidth, marker: { color: colour(tone) } },
      ],
      layout: {
        height: 300,
        hovermode: "x",
        xaxis: {
          title: "scale",
          range: [low, high],
          tickvals,
          ticktext: tickvals.map((n) => `2<sup>${n}</sup>`),
        },
        yaxis: { title: "blocks", type: "log", range: [-0.3, top], dtick: 1, tickformat: "~s" },
      },
    };
  }
  const describe = ({ pointNumber: n }) => [
    `${binned ? "scales from" : "scale"} ${scales[n]}`,
    `${counted(counts[n], "block")} (${brief((100 * counts[n]) / total)}%)`,
  ];
  const note = `${counted(total, "block")}, leaving out any that decode to zeros.`;
  return el(
    "figure.stack.histogram",
    heading,
    chart("Histogram of block scales", build, describe),
    el("p.note", note, binned && " There are four bins to an octave."),
  );
}

export function errorMap({ peak, stepDb, lastStep, cells, rows, cols, pool }, blocks, onBlock) {
  const across = cols.length - 1;
  const steps = [...cells].map((c) => (c === EXACT_CELL ? null : c.charCodeAt(0) - FIRST_CELL));
  const errorAt = (step) => peak / 10 ** ((step * stepDb) / 10);
  const span = steps.reduce((a, b) => Math.max(a, b), LEAST_MAP_SPAN_DB / stepDb);
  const middle = ([start, stop]) => (start + stop) / 2;
  const wholeTicks = (size) => ({
    showgrid: false,
    tickformat: "d",
    dtick: size < 10 ? 1 : undefined,
  });
  const build = () => ({
    traces: [
      {
        type: "heatmap",
        x: cols,
        y: rows,
        z: rows
          .slice(1)
          .map((_, y) => steps.slice(y * across, (y + 1) * across).map((s) => s && -s)),
        zmin: -span,
        zmax: 0,
        colorscale: heatScale(),
        showscale: false,
      },
      {
        x: blocks.map((block) => middle(block.cols)),
        y: blocks.map((block) => middle(block.rows)),
        mode: "markers",
        cliponaxis: false,
        marker: { symbol: "circle-open", size: 15, color: colour("ink"), line: { width: 1.5 } },
      },
    ],
    layout: {
      height: 300,
      margin: { r: 26, t: 10 },
      plot_bgcolor: colour("sunken"),
      annotations: blocks
        .map((block, n) => ({
          x: middle(block.cols),
          y: middle(block.rows),
          text: String(n + 1),
          showarrow: false,
          xanchor: "left",
          xshift: 8,
          bgcolor: colour("panel"),
          font: { color: colour("ink"), size: 10, weight: 700 },
        }))
        .reverse(),
      xaxis: { title: "column", range: [0, cols.at(-1)], ...wholeTicks(cols.at(-1)) },
      yaxis: { title: "row", range: [rows.at(-1), 0], ...wholeTicks(rows.at(-1)) },
    },
  });
  const isPooled = pool[0] * pool[1] > 1;
  function describe({ curveNumber, pointNumber }) {
    if (curveNumber)
      return [`block ${blocks[pointNumber].index}`, `squared error ${blocks[pointNumber].error}`];
    const [y, x] = pointNumber;
    const step = steps[y * across + x];
    const bounds = step === lastStep ? "under " : `${brief(errorAt(step + 1))} to `;
    return [
      `rows ${rows[y]}:${rows[y + 1]}, columns ${cols[x]}:${cols[x + 1]}`,
      step === null
        ? "exact"
        : `${isPooled ? "worst block's " : ""}squared error ${bounds}${brief(errorAt(step))}`,
    ];
  }
  const open = ({ curveNumber, pointNumber }) => curveNumber && onBlock(pointNumber);
  const each = isPooled ? `the worst of up to ${commas(pool[0] * pool[1])} blocks` : "one block";
  return el(
    "figure.stack.error-map",
    el(
      "figcaption.top",
      el("h3", "Block error"),
      el(
        "div.legend",
        ramp((span === lastStep ? "\u2264 " : "") + brief(errorAt(span)), brief(peak)),
      ),
    ),
    chart("Map of block error", build, describe, open),
    el(
      "p.note",
      `Squared error, on a log scale. A cell is ${each}.`,
      steps.includes(null) && " Grey is exact.",
    ),
  );
}
