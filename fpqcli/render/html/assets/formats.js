// Formats side by side: their totals, and how each treats each projection.

import { counted, dot, el, figureTable, menu, section } from "./dom.js";
import { caseSwatch, choose, columns, report, series, textAt, valueAt } from "./data.js";
import { dodged, rowAxis, valueAxis } from "./axes.js";
import { chart, colour, fillWithCharts } from "./chart.js";

function totalsTable() {
  const { columns: heads, rows } = report.totals;
  const line = ([label, ...texts]) => {
    // In a log, a role comes before the format.
    const index = report.cases.indexOf(label.split(", ").at(-1));
    return [[dot(index < 0 ? "neutral" : series(index)), label], ...texts];
  };
  return figureTable("Totals", heads, rows.map(line));
}

function spreadChart(key) {
  const { heading, better, meaning } = columns.get(key);
  const present = [...new Set(report.spread[key].map((range) => range.projection))].sort(
    (a, b) => a - b,
  );
  const ranges = report.spread[key].map((range) => ({
    ...range,
    projection: present.indexOf(range.projection),
  }));
  const byCase = Map.groupBy(ranges, (range) => range.index);
  const values = ranges.flatMap(({ rows }) => rows.map((p) => valueAt(key, p)));
  const { level, most } = dodged(ranges);

  function trace(own, index) {
    const xs = (range) => range.rows.map((p) => valueAt(key, p));
    const color = colour(series(index));
    return {
      x: own.flatMap((range) => [...xs(range).map((x) => (Number.isFinite(x) ? x : null)), null]),
      y: own.flatMap((range) => [...range.rows.map(() => level(range)), null]),
      customdata: own.flatMap((range) => Array(4).fill(ranges.indexOf(range))),
      mode: "lines+markers",
      line: { color, width: 2 },
      marker: {
        color,
        size: own.flatMap(() => [7, 9, 7, 0]),
        symbol: own.flatMap(() => ["line-ns", "circle", "line-ns", "circle"]),
        opacity: 1,
        line: { color, width: 1.5 },
      },
    };
  }

  const build = (width) => ({
    traces: [...byCase].map(([n, own]) => trace(own, n)),
    layout: {
      height: 56 + present.length * Math.min(60, 14 + 8 * most),
      xaxis: valueAxis(columns.get(key), values),
      yaxis: {
        ...rowAxis(
          present.map((n) => report.projections[n]),
          width,
        ),
        showgrid: true,
      },
    },
  });
  const rowAt = (point) => ranges[point.customdata].rows[point.pointNumber % 4];
  function describe(point) {
    const { count, rows, index } = ranges[point.customdata];
    const [worst, median, best] = rows.map((p) => textAt(key, p));
    const [first, last] = better ? ["worst", "best"] : ["largest", "smallest"];
    return [
      textAt("name", rowAt(point)),
      `${report.cases[index]}, ${heading} ${textAt(key, rowAt(point))}`,
      count > 1 &&
        `${counted(count, "tensor")}: ${first} ${worst}, median ${median}, ${last} ${best}`,
    ];
  }
  const undrawn = values.some((value) => !Number.isFinite(value));
  return [
    el("div.legend", [...byCase.keys()].map(caseSwatch)),
    chart(`${heading} by projection and format`, build, describe, (point) => choose(rowAt(point))),
    el(
      "p.note",
      `${meaning}. `,
      "A dot is a projection's median tensor, and its line reaches to the two extremes.",
      undrawn && " Infinite figures, such as an exact tensor's SQNR, are not drawn.",
    ),
  ];
}

export function formatsSection() {
  const keys = Object.keys(report.spread ?? {});
  const body = el("figure.stack");
  const update = (key) => fillWithCharts(body, spreadChart(key));
  if (keys.length) update(keys[0]);
  const options = keys.map((key) => [key, columns.get(key).heading]);
  return section(
    "formats",
    report.cases.length > 1 ? "Formats side by side" : "Totals",
    keys.length > 0 && menu("Compare", options, update),
    report.totals.rows.length > 0 && totalsTable(),
    keys.length > 0 && body,
  );
}
