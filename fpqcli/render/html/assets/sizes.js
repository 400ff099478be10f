// Where the bytes go.

import { counted, el, section, swatch } from "./dom.js";
import { caseSwatch, report, series } from "./data.js";
import { dodged, rowAxis } from "./axes.js";
import { chart, colour } from "./chart.js";

const PART_COLOURS = {
  "as the file has them": "neutral",
  data: "data",
  scales: "scales",
  padding: "padding",
};
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

function byteUnit(largest) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log2(largest / 2) / 10)));
  return [1024 ** power, BYTE_UNITS[power]];
}

function sizeFigure(title, legend, build, describe) {
  const caption = el("figcaption.top", el("h3", title), el("div.legend", legend));
  return el("figure.stack", caption, chart(title, build, describe));
}

function byPart(bars) {
  const parts = Object.keys(PART_COLOURS).filter((part) =>
    bars.some((bar) => bar.parts[part]?.[0]),
  );
  const totals = bars.map((bar) => Object.values(bar.parts).reduce((sum, [size]) => sum + size, 0));
  const [unit, title] = byteUnit(Math.max(...totals));
  const build = (width) => ({
    traces: parts.map((part) => ({
      type: "bar",
      orientation: "h",
      x: bars.map((bar) => (bar.parts[part] ? bar.parts[part][0] / unit : null)),
      y: bars.map((_, n) => n),
      marker: { color: colour(PART_COLOURS[part]) },
    })),
    layout: {
      height: 56 + bars.length * (bars.length > 6 ? 26 : 44),
      barmode: "stack",
      bargap: 0.35,
      margin: { r: 84 },
      xaxis: { title, range: [0, Math.max(...totals) / unit] },
      yaxis: rowAxis(
        bars.map((bar) => bar.label),
        width,
      ),
      annotations: bars.map((bar, y) => ({
        x: totals[y] / unit,
        y,
        text: bar.total,
        showarrow: false,
        xanchor: "left",
        xshift: 4,
        font: { color: colour("ink") },
      })),
    },
  });
  const describe = ({ y }) => [
    bars[y].label,
    ...Object.entries(bars[y].parts).map(([part, [, text]]) => `${part}: ${text}`),
  ];
  const legend = parts.map((part) => swatch(PART_COLOURS[part], part));
  return sizeFigure("By content", legend, build, describe);
}

function byProjection(entries) {
  const [unit, title] = byteUnit(Math.max(...entries.map(({ size }) => size)));
  const byCase = [...Map.groupBy(entries, ({ index }) => index).values()];
  // Where no tensor has two formats, the formats' bytes add up to the model's.
  const isStacked = report.table.rowCount === report.table.tensorCount;
  const { level, most } = isStacked
    ? { level: (mark) => mark.projection, most: 1 }
    : dodged(entries);
  const build = (width) => ({
    traces: byCase.map((own) => ({
      type: "bar",
      orientation: "h",
      x: own.map(({ size }) => size / unit),
      y: own.map(level),
      width: 0.66 / most,
      marker: { color: colour(series(own[0].index)) },
    })),
    layout: {
      height: 56 + report.projections.length * Math.min(60, 14 + 7 * most),
      barmode: isStacked ? "stack" : "overlay",
      xaxis: { title },
      yaxis: rowAxis(report.projections, width),
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const { index, projection, count, text } = byCase[curveNumber][pointNumber];
    const what = `${counted(count, "tensor")} as ${report.cases[index]}`;
    return [report.projections[projection], `${what}: ${text}`];
  }
  return sizeFigure(
    "By projection",
    byCase.map(([first]) => caseSwatch(first.index)),
    build,
    describe,
  );
}

export function sizesSection() {
  const { bars, skipped, byProjection: entries } = report.sizes;
  return section(
    "sizes",
    "Size",
    null,
    el(
      "div.columns",
      { style: "--least: 420px" },
      bars.length > 0 && byPart(bars),
      report.projections.length > 1 && byProjection(entries),
    ),
    skipped && el("p.note", `Skipped tensors are left out of these. They take another ${skipped}.`),
  );
}
