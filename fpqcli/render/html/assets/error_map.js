// The map of a tensor's block error, with its worst blocks and its outliers marked.

import { brief, commas, el, ramp } from "./dom.js";
import { chart, colour, heatScale } from "./chart.js";

/** How Python writes a cell: its steps below the worst, from this character on. */
const FIRST_CELL = "(".charCodeAt(0);
const EXACT_CELL = "~";
/** Less than a decade between the best cell and the worst is noise. */
const LEAST_MAP_SPAN_DB = 10;
const MAP_HEIGHT = 300;
const DIGIT_PX = 8;

/** An arrow at the map's edge for each outlier, with its index if there is room for that. */
function outlierArrows({ axis, largest }, size, sidePx) {
  const isColumn = axis === "column";
  const labelled = [];
  const labelPx = isColumn ? DIGIT_PX * (String(size).length + 1) : 13;
  return largest.map(([index]) => {
    const px = (index / size) * sidePx;
    const hasRoom = labelled.every((other) => Math.abs(other - px) > labelPx);
    if (hasRoom) labelled.push(px);
    const place = isColumn
      ? { x: index + 0.5, y: 1, yref: "paper", ax: 0, ay: -9, yanchor: "bottom" }
      : { y: index + 0.5, x: 1, xref: "paper", ax: 9, ay: 0, xanchor: "left" };
    const look = { arrowhead: 2, arrowwidth: 1.5, arrowcolor: colour("ink"), borderpad: 0 };
    const font = { color: colour("ink"), size: 11, weight: 700 };
    return { ...place, ...look, font, text: hasRoom ? String(index) : "" };
  });
}

function outlierNote({ axis, count, largest }) {
  const listed = largest.map(([index, ratio]) => `${index} (${ratio})`).join(", ");
  const more = count > largest.length ? `, and ${commas(count - largest.length)} more` : "";
  return el(
    "p.note.outliers",
    `Arrows mark the outlier ${axis}s, far larger than the median ${axis}: `,
    el("b", listed),
    `${more}.`,
  );
}

export function errorMap(map, blocks, onBlock) {
  const { peak, stepDb, lastStep, cells, rows, cols, pool, outliers } = map;
  const has = (axis) => outliers.some((found) => found.axis === axis);
  const margin = { r: has("row") ? 54 : 26, t: has("column") ? 28 : 10 };
  const arrows = (width) =>
    outliers.flatMap((found) =>
      found.axis === "column"
        ? outlierArrows(found, cols.at(-1), width - 70 - margin.r)
        : outlierArrows(found, rows.at(-1), MAP_HEIGHT - 44 - margin.t),
    );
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
  const build = (width) => ({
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
      height: MAP_HEIGHT,
      margin,
      plot_bgcolor: colour("sunken"),
      annotations: blocks
        .map((block, n) => ({
          x: middle(block.cols),
          y: middle(block.rows),
          text: String(n + 1),
          showarrow: false,
          // A number goes on the side of its circle that is away from the rows' arrows.
          ...(middle(block.cols) > cols.at(-1) / 2
            ? { xanchor: "right", xshift: -8 }
            : { xanchor: "left", xshift: 8 }),
          bgcolor: colour("panel"),
          font: { color: colour("ink"), size: 10, weight: 700 },
        }))
        .reverse()
        .concat(arrows(width)),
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
  const least = (span === lastStep ? "\u2264 " : "") + brief(errorAt(span));
  const each = isPooled ? `the worst of up to ${commas(pool[0] * pool[1])} blocks` : "one block";
  return el(
    "figure.stack.error-map",
    el(
      "figcaption.top",
      el("h3", "Block error"),
      el("div.legend", ramp(least, `${brief(peak)} squared error`)),
    ),
    chart("Map of block error", build, describe, open),
    el(
      "p.note",
      "The stronger a cell's colour, the more quantizing changed the values in that part of the ",
      `matrix. A cell is ${each}, by squared error on a log scale. Circles mark the worst blocks.`,
      steps.includes(null) && " Grey is exact.",
    ),
    outliers.map(outlierNote),
  );
}
