// How the layer map colours a column: a level from 0 to 1 for each row, and the key to it.

import { ramp, swatch } from "./dom.js";
import { caseSwatch, report, series, textAt, valueAt } from "./data.js";
import { spansDecades } from "./axes.js";
import { colour, heatScale } from "./chart.js";

/** A smaller spread than this is noise, and must not look like structure. */
const LEAST_SPAN_DB = 0.25;
const RESULT_SHADES = { passed: "calm", "not compared": "doubt", failed: "error" };

function categories(names, indexAt, key) {
  const steps = (name, n) => [n, n + 1].map((edge) => [edge / names.length, colour(name)]);
  return {
    level: (p) => (indexAt(p) + 0.5) / names.length,
    scale: () => names.flatMap(steps),
    key,
  };
}

function graded(column, rows) {
  const { key, unit, better } = column;
  const values = rows.map((p) => valueAt(key, p));
  const isLog = unit !== "dB" && spansDecades(values.filter((value) => value !== 0));
  const sign = better === "higher" ? -1 : 1;
  const badness = (p) => sign * (isLog ? Math.log(valueAt(key, p)) : valueAt(key, p));
  const known = rows.filter((p) => valueAt(key, p) !== null);
  const ranked = known.filter((p) => Number.isFinite(badness(p)));
  ranked.sort((a, b) => badness(a) - badness(b));

  // A few cells that are far better than the rest would leave the rest all one shade.
  const [best, worst] = [ranked[Math.floor(ranked.length / 20)], ranked.at(-1)];
  const high = worst === undefined ? 0 : badness(worst);
  const low = best === undefined ? 0 : badness(best);
  const isWidened = unit === "dB" && high - low < LEAST_SPAN_DB;
  const span = isWidened ? LEAST_SPAN_DB : high - low;
  const level = (p) => {
    if (valueAt(key, p) === null) return null;
    return Math.max(0, Math.min(1, (badness(p) - low) / (span || Number.MIN_VALUE)));
  };

  let legend;
  if (best === undefined || !span) {
    const shades = new Map(known.map((p) => [textAt(key, p), level(p)]));
    legend = [...shades].map(([text, shade]) => swatch(shade ? "heat-5" : "heat-0", text));
  } else {
    const beyond = known.some((p) => badness(p) < low) ? (sign < 0 ? "\u2265 " : "\u2264 ") : "";
    const end = isWidened ? (sign * (low + span)).toFixed(2) : textAt(key, worst);
    legend = ramp(beyond + textAt(key, best), `${end} ${column.heading}${isLog ? " (log)" : ""}`);
  }
  return { level, scale: heatScale, key: legend };
}

export function shading(column, rows) {
  if (column.key === "passed") {
    const results = Object.keys(RESULT_SHADES);
    const shown = results.filter((result) => rows.some((p) => textAt("passed", p) === result));
    return categories(
      Object.values(RESULT_SHADES),
      (p) => results.indexOf(textAt("passed", p)),
      shown.map((result) => swatch(RESULT_SHADES[result], result)),
    );
  }
  if (column.key === "format") {
    const indices = report.cases.map((_, n) => n);
    return categories(indices.map(series), (p) => report.table.case[p], indices.map(caseSwatch));
  }
  return graded(column, rows);
}
