// Each tensor's figures over the steps of a dump or a training run.

import { choices, commas, counted, el, fill, moved, roving, section } from "./dom.js";
import { caseSwatch, report, series } from "./data.js";
import { valueAxis } from "./axes.js";
import { chart, colour, fillWithCharts, hideTip, showTip } from "./chart.js";
import { matcher } from "./filter.js";

const MAX_PICKS = 300;

const caseOf = (line) => report.cases.indexOf(line.case);
const rankText = ({ rank }) => (rank === null ? "" : `rank ${rank}`);

/** A dashed line at the step at which a change began. */
function beginning(step, steps) {
  const isLate = step > (steps[0] + steps.at(-1)) / 2;
  const line = { color: colour("error"), width: 1.5, dash: "dash" };
  const label = { text: `step ${commas(step)}`, font: { color: colour("error") } };
  const place = { x: step, y: 1, yref: "paper", yanchor: "bottom", showarrow: false };
  return {
    shapes: [{ type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line }],
    annotations: [{ ...label, ...place, xanchor: isLate ? "right" : "left" }],
  };
}

function trendChart(tensor, { key, heading, unit }) {
  // Formats of one tensor have the same amax, and would draw one line over another.
  const same = (a, b) => a.rank === b.rank && String(a.values[key]) === String(b.values[key]);
  const isShared = ["amax", "rms", "channel_ratio", "token_ratio", "recorded"].includes(key);
  const lines = tensor.lines.filter(
    (a, n, all) => !isShared || all.findIndex((b) => same(a, b)) === n,
  );
  const values = lines.flatMap((line) => line.values[key]);
  if (!values.some(Number.isFinite)) return null;
  const steps = [...new Set(lines.flatMap((line) => line.steps))].sort((a, b) => a - b);
  const build = () => ({
    traces: lines.map((line) => ({
      x: line.steps,
      y: line.values[key],
      mode: line.steps.length > 60 ? "lines" : "lines+markers",
      line: { color: colour(isShared ? "ink" : series(caseOf(line))), width: 2 },
      marker: { size: line.steps.length > 20 ? 4 : 6 },
    })),
    layout: {
      height: 200,
      margin: { t: 20 },
      ...(key in tensor.began && beginning(tensor.began[key], steps)),
      xaxis: { title: "step", tickformat: "d", tickvals: steps.length <= 8 ? steps : undefined },
      yaxis: valueAxis({ heading, unit }, values),
    },
  });
  function describe({ curveNumber, pointNumber }) {
    const line = lines[curveNumber];
    const which = [!isShared && line.case, rankText(line), `step ${line.steps[pointNumber]}`];
    return [which.filter(Boolean).join(", "), `${heading} ${line.text[key][pointNumber]}`];
  }
  const node = chart(`${heading} by step. The arrow keys read its points.`, build, describe);
  let place = -1;
  node.tabIndex = 0;
  node.addEventListener("blur", hideTip);
  node.addEventListener("keydown", (event) => {
    const next = moved(place, event.key, steps.length);
    if (next === undefined) return;
    event.preventDefault();
    const step = steps[(place = next)];
    const figures = lines.flatMap((line) => {
      const text = line.text[key][line.steps.indexOf(step)];
      const which = [!isShared && line.case, rankText(line)].filter(Boolean).join(", ");
      return text === undefined ? [] : `${which || heading} ${text}`;
    });
    const { left, top, width } = node.getBoundingClientRect();
    showTip([`step ${commas(step)}`, ...figures], left + (width * place) / steps.length, top);
  });
  return node;
}

/** A number that the job recorded, with the step at which the tensor's change began. */
function scalarChart(tensor, { heading, line }) {
  const [step] = Object.values(tensor.began);
  const began = step === undefined ? {} : { recorded: step };
  return trendChart({ lines: [line], began }, { key: "recorded", heading, unit: "" });
}

function hotChannels(hot, _, all) {
  const whose = all.length > 1 ? ` on ${rankText(hot)}` : "";
  if (!hot.count) return el("p.note", `No channel stays hot${whose}.`);
  const chip = ([index, steps, ratio]) =>
    el(
      "li",
      el("b", String(index)),
      el("span.soft", ` at ${ratio}x, in ${counted(steps, "step")}`),
    );
  const more = hot.count - hot.channels.length;
  return [
    el("h3", `Hot channels${whose}`, el("span.note", ", by RMS over the median channel's")),
    el("ul.chips", hot.channels.map(chip), more > 0 && el("li.soft", `and ${commas(more)} more`)),
  ];
}

const trendOf = new Map(report.trends?.tensors.map((tensor) => [tensor.name, tensor]));

/** The charts of the tensor of this name, if the page has any. */
export function trendFigure(name, title) {
  const tensor = trendOf.get(name);
  if (!tensor) return null;
  const legend = el("div.legend", [...new Set(tensor.lines.map(caseOf))].map(caseSwatch));
  return el(
    "figure.stack",
    el("figcaption.top", el("h3", title), legend),
    el(
      "div.columns",
      { style: "--least: 280px" },
      tensor.keys.map((key) => trendChart(tensor, report.trends.columns[key])),
      report.trends.scalars.map((scalar) => scalarChart(tensor, scalar)),
    ),
    tensor.signal !== "" &&
      el("p.note", "A dashed line marks the step at which that figure began to worsen."),
    tensor.hot.map(hotChannels),
  );
}

/** A tensor's name, which leads to its charts if the page has them. */
export function trendLink(name) {
  const onclick = () => document.dispatchEvent(new CustomEvent("trend", { detail: name }));
  return trendOf.has(name) ? el("button.name", { onclick }, name) : el("span.name", name);
}

export function trendsSection() {
  const { tensors, count, notes } = report.trends;
  const [picks, body] = [el("div.picks"), el("div")];
  let chosen;
  function show(tensor) {
    chosen = tensor;
    fillWithCharts(body, trendFigure(tensor.name, el("span.name", tensor.name)));
  }
  /** A chosen trend is an entry in the browser's history, so Back returns to the one before. */
  function choose(tensor) {
    const address = `#${new URLSearchParams({ trend: tensor.name })}`;
    if (location.hash !== address) history.pushState(null, "", address);
    show(tensor);
  }
  function list(text) {
    const matches = matcher(text);
    const found = tensors.filter((tensor) => matches(tensor.name));
    const shown = found.slice(0, MAX_PICKS);
    const labels = shown.map((t) => [
      el("span.name", t.name),
      el(t.alarm ? "span.alarm" : "span.soft", t.signal || t.growth),
    ]);
    fill(
      picks,
      roving(choices(labels, shown.indexOf(chosen), (n) => choose(shown[n]))),
      !found.length && el("p.capped", "No tensor matches."),
      found.length > MAX_PICKS &&
        el("p.capped", `Filter to reach the other ${commas(found.length - MAX_PICKS)}.`),
    );
  }
  const addressed = () => trendOf.get(new URLSearchParams(location.hash.slice(1)).get("trend"));
  show(addressed() ?? tensors[0]);
  list("");
  const search = el("input", {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter trends",
    oninput: (event) => list(event.target.value),
  });
  document.addEventListener("trend", ({ detail: name }) => {
    choose(trendOf.get(name));
    list((search.value = ""));
    picks.querySelector('[aria-pressed="true"]')?.focus();
    body.closest("section").scrollIntoView();
  });
  addEventListener("hashchange", () => {
    const wanted = addressed() ?? (location.hash ? chosen : tensors[0]);
    if (wanted === chosen) return;
    show(wanted);
    list(search.value);
  });
  const held = `${commas(tensors.length)} of ${counted(count, "tensor")}`;
  return section(
    "trends",
    "Over the steps",
    search,
    el("p.note", notes.length > 0 && notes.join(" ")),
    tensors.length < count &&
      el("p.capped", `The page has room for the trends of ${held}. --json has all.`),
    el(
      "div.trend",
      el("div.stack", el("p.note", "Those that changed most come first"), picks),
      body,
    ),
  );
}
