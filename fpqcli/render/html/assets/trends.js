// A dump's tensors over its steps.

import { choices, commas, counted, el, fill, section } from "./dom.js";
import { caseSwatch, report, series } from "./data.js";
import { valueAxis } from "./axes.js";
import { chart, colour, fillWithCharts } from "./chart.js";
import { matcher } from "./filter.js";

const MAX_PICKS = 300;

const caseOf = (line) => report.cases.indexOf(line.case);
const rankText = ({ rank }) => (rank === null ? "" : `rank ${rank}`);

function trendChart(tensor, { key, heading, unit }) {
  // Formats of one tensor have the same amax, and would draw one line over another.
  const same = (a, b) => a.rank === b.rank && String(a.values[key]) === String(b.values[key]);
  const isShared = key === "amax";
  const lines = tensor.lines.filter(
    (a, n, all) => !isShared || all.findIndex((b) => same(a, b)) === n,
  );
  const values = lines.flatMap((line) => line.values[key]);
  if (!values.some(Number.isFinite)) return null;
  const steps = [...new Set(lines.flatMap((line) => line.steps))];
  const build = () => ({
    traces: lines.map((line) => ({
      x: line.steps,
      y: line.values[key],
      mode: line.steps.length > 60 ? "lines" : "lines+markers",
      line: { color: colour(isShared ? "ink" : series(caseOf(line))), width: 2 },
      marker: { size: 6 },
    })),
    layout: {
      height: 190,
      xaxis: { title: "step", tickformat: "d", tickvals: steps.length <= 8 ? steps : undefined },
      yaxis: valueAxis({ heading, unit }, values),
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const line = lines[curveNumber];
    const which = [!isShared && line.case, rankText(line), `step ${line.steps[pointNumber]}`];
    return [which.filter(Boolean).join(", "), `${heading} ${line.text[key][pointNumber]}`];
  }
  return chart(`${heading} by step`, build, describe);
}

function hotChannels(hot, _, all) {
  const whose = all.length > 1 ? ` on ${rankText(hot)}` : "";
  if (!hot.count) return el("p.note", `No hot channel${whose}.`);
  const chip = ([index, steps, ratio]) =>
    el(
      "li",
      el("b", String(index)),
      el("span.soft", ` at ${ratio}x, in ${steps} of ${counted(hot.steps, "step")}`),
    );
  const more = hot.count - hot.channels.length;
  return [
    el("h3", `Hot channels${whose}`, el("span.note", ", by RMS over the median channel's")),
    el("ul.chips", hot.channels.map(chip), more > 0 && el("li.soft", `and ${commas(more)} more`)),
  ];
}

export function trendsSection() {
  const { tensors, count, sampled, columns: figures } = report.trends;
  const [picks, body] = [el("div.picks"), el("figure.stack")];
  let chosen;
  function show(tensor) {
    chosen = tensor;
    const legend = el("div.legend", [...new Set(tensor.lines.map(caseOf))].map(caseSwatch));
    fillWithCharts(
      body,
      el("figcaption.top", el("h3", el("span.name", tensor.name)), legend),
      el(
        "div.columns",
        { style: "--least: 280px" },
        figures.map((column) => trendChart(tensor, column)),
      ),
      tensor.hot.map(hotChannels),
    );
  }
  function list(text) {
    const matches = matcher(text);
    const found = tensors.filter((tensor) => matches(tensor.name));
    const shown = found.slice(0, MAX_PICKS);
    const labels = shown.map((t) => [el("span.name", t.name), el("span.soft", t.growth)]);
    fill(
      picks,
      choices(labels, shown.indexOf(chosen), (n) => show(shown[n])),
      !found.length && el("p.capped", "No tensor matches."),
      found.length > MAX_PICKS &&
        el("p.capped", `Filter to reach the other ${commas(found.length - MAX_PICKS)}.`),
    );
  }
  show(tensors[0]);
  list("");
  const oninput = (event) => list(event.target.value);
  const search = { type: "search", placeholder: "Filter by name", "aria-label": "Filter trends" };
  const held = `${commas(tensors.length)} of ${counted(count, "tensor")}`;
  return section(
    "trends",
    "Over the steps",
    el("input", { ...search, oninput }),
    sampled &&
      el("p.note", "Here an input's amax is of all tokens. Other figures are of those kept."),
    tensors.length < count &&
      el("p.capped", `The page has room for the trends of ${held}. --json has all.`),
    el(
      "div.trend",
      el("div.stack", el("p.note", "By growth of amax, from the first step to the last"), picks),
      body,
    ),
  );
}
