// The map of layers and projections.

import { choices, commas, counted, el, menu, section, swatch } from "./dom.js";
import { choose, columns, report, textAt } from "./data.js";
import { columnAxis, rowAxis } from "./axes.js";
import { chart, colour, fillWithCharts, hideTip, showTip } from "./chart.js";
import { shading } from "./shades.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MAX_PANELS_TOGETHER = 2;

function standsFor(key) {
  return key === "format" ? "coarsest" : columns.get(key).better ? "worst" : "largest";
}

function cellLines(panel, key, n) {
  const position = panel.worst[key][n];
  const { heading } = columns.get(key);
  const figure = key === "format" ? "" : `, ${heading} ${textAt(key, position)}`;
  const [count, failures] = [panel.counts[n], panel.failures[n]];
  return [
    textAt("name", position),
    textAt("format", position) + figure,
    count > 1 && `The ${standsFor(key)} of ${counted(count, "tensor")} in this cell`,
    panel.nonfinite[n] > 0 && "Holds NaN or Inf",
    failures > 0 && key !== "passed" && (count > 1 ? `${commas(failures)} failed` : "Failed"),
  ];
}

/** Arrow keys move a cursor to the next cell that holds a tensor, and Enter opens it. */
function steer(node, panel, key) {
  // It starts at the top left, from where Right and Down both lead somewhere.
  const isBefore = ([ax, ay], [bx, by]) => ax < bx || (ax === bx && ay < by);
  let at = panel.cells.reduce((best, cell, n) => (isBefore(cell, panel.cells[best]) ? n : best), 0);
  function show() {
    const [x, y] = panel.cells[at];
    const line = { color: colour("link"), width: 3 };
    Plotly.relayout(node, {
      shapes: [{ x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line }],
    });
    const box = node.querySelector(".shapelayer path").getBoundingClientRect();
    showTip(cellLines(panel, key, at), box.left, box.bottom - 8);
  }
  function move([dx, dy]) {
    const [x, y] = panel.cells[at];
    const cost = ([cx, cy]) => {
      const along = (cx - x) * dx + (cy - y) * dy;
      return along > 0 ? along + 1000 * Math.abs((cx - x) * dy + (cy - y) * dx) : Infinity;
    };
    at = panel.cells.reduce(
      (best, cell, n) => (cost(cell) < cost(panel.cells[best]) ? n : best),
      at,
    );
    show();
  }
  node.tabIndex = 0;
  node.setAttribute("role", "application");
  node.addEventListener("focus", () => node.matches(":focus-visible") && show());
  node.addEventListener("blur", () => {
    hideTip();
    if (node.layout?.shapes?.length) Plotly.relayout(node, { shapes: [] });
  });
  node.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choose(panel.worst[key][at]);
    else if (event.key in ARROWS) move(ARROWS[event.key]);
    else return;
    event.preventDefault();
  });
}

function mapPanel(panel, key) {
  const [{ layers }, { projections }] = [report.map, report];
  const shades = shading(columns.get(key), panel.worst[key]);
  const levels = panel.worst[key].map(shades.level);
  const hasBlanks = levels.includes(null);
  const cellAt = new Map(panel.cells.map((cell, n) => [String(cell), n]));
  const pointed = ({ x, y }) => cellAt.get(`${x},${y}`);
  const spoilt = panel.cells.filter((_, n) => panel.nonfinite[n]);
  const isCrossed = (n) => key !== "passed" && panel.failures[n] && !panel.nonfinite[n];
  const crossed = panel.cells.filter((_, n) => isCrossed(n));

  function build(width) {
    const yaxis = rowAxis(projections, width);
    const plotPx = width - yaxis.widestPx - 26;
    const cellPx = plotPx / layers.length;
    const gap = cellPx > 6 ? 2 : 0;
    function heat(levelAt, colorscale) {
      const z = projections.map(() => layers.map(() => null));
      panel.cells.forEach(([x, y], n) => (z[y][x] = levelAt(n)));
      const gaps = { hoverongaps: false, xgap: gap, ygap: 2 };
      return { type: "heatmap", z, zmin: 0, zmax: 1, colorscale, showscale: false, ...gaps };
    }
    const grey = [0, 1].map((edge) => [edge, colour("line")]);
    const blanks = hasBlanks ? [heat((n) => (levels[n] === null ? 0 : null), grey)] : [];
    const marks = (cells, symbol, color, outline) => ({
      x: cells.map(([x]) => x),
      y: cells.map(([, y]) => y),
      mode: "markers",
      hoverinfo: "skip",
      marker: {
        symbol,
        size: Math.max(6, Math.min(11, cellPx - 2)),
        color,
        line: { color: outline, width: 1 },
      },
    });
    return {
      traces: [
        heat((n) => levels[n], shades.scale()),
        marks(crossed, "x", "white", "black"),
        marks(spoilt, "triangle-up", colour("error"), "white"),
        ...blanks,
      ],
      layout: {
        height: 52 + projections.length * (projections.length > 16 ? 17 : 21),
        xaxis: { ...columnAxis(layers, plotPx), title: "layer" },
        yaxis,
      },
    };
  }

  const node = chart(
    `${panel.label} by layer and projection. Arrow keys move, and Enter opens a tensor.`,
    build,
    (point) => pointed(point) !== undefined && cellLines(panel, key, pointed(point)),
    (point) => pointed(point) !== undefined && choose(panel.worst[key][pointed(point)]),
  );
  steer(node, panel, key);
  const legend = el(
    "div.legend",
    crossed.length > 0 && el("span", "\u2716 failed"),
    spoilt.length > 0 && el("span", el("span.alarm", "\u25b2"), " NaN or Inf"),
    hasBlanks && swatch("line", "no figure"),
    shades.key,
  );
  return el(
    "figure.stack",
    { style: `max-width: ${440 + 90 * layers.length}px` },
    el("figcaption.top", el("h3", panel.label), legend),
    node,
  );
}

export function mapSection() {
  const { keys, panels, layers } = report.map;
  const together = panels.length <= MAX_PANELS_TOGETHER;
  const state = { key: keys[0], panel: 0 };
  const body = el(layers.length <= 16 ? "div.columns" : "div.stack", { style: "--least: 480px" });
  const note = el("p.note");
  function update(change) {
    const { key, panel } = Object.assign(state, change);
    const { meaning, better, unit } = columns.get(key);
    const pooled = panels.some(({ counts }) => counts.some((count) => count > 1));
    note.textContent = [
      unit && `${meaning}. A stronger colour is ${better ? "worse" : "larger"}.`,
      pooled &&
        `Where tensors share a cell, as experts or steps do, it shows the ${standsFor(key)}.`,
      unit && panels.length > 1 && "Each map has its own scale.",
      "Choose a cell to see its tensor.",
    ]
      .filter(Boolean)
      .join(" ");
    fillWithCharts(
      body,
      (together ? panels : [panels[panel]]).map((p) => mapPanel(p, key)),
    );
  }
  update({});
  const labels = panels.map((panel) => panel.label);
  return section(
    "layers",
    "By layer",
    menu(
      "Colour by",
      keys.map((key) => [key, columns.get(key).heading]),
      (key) => update({ key }),
    ),
    !together &&
      el(
        "div.tabs",
        choices(labels, 0, (panel) => update({ panel })),
      ),
    body,
    note,
  );
}
