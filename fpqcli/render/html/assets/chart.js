// The one way into plotly. It reads markup and templates in the text that it is given, so tips and
// legends are our own elements, and the only names that reach it are the escaped ticks made here.

import { el, fill } from "./dom.js";

const LETTER_PX = 6.8;
const live = new Map();
const palette = new Map();

/** A colour of theme.css as the current theme resolves it, which takes an element to find out. */
export function colour(name) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(el("i", { style: `color: var(--${name})` }));
    palette.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return palette.get(name);
}

export const heatScale = () => [0, 1, 2, 3, 4, 5].map((n) => [n / 5, colour(`heat-${n}`)]);

/** Text between two dollars would be taken for TeX. */
const escaped = (text) => text.replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

/** The end of a name says the most. */
function shortened(text, most) {
  const letters = [...text];
  return letters.length > most ? `\u2026${letters.slice(1 - most).join("")}` : text;
}

/** Labels at 0, 1, 2 and so on, no wider than `room` pixels. */
export function labelAxis(labels, room, every = 1) {
  const most = Math.max(6, Math.floor(room / LETTER_PX));
  const last = labels.length - 1;
  const tickvals = labels
    .map((_, n) => n)
    .filter((n) => n === last || (n % every === 0 && last - n >= every));
  return {
    tickvals,
    ticktext: tickvals.map((n) => escaped(shortened(labels[n], most))),
    range: [-0.5, labels.length - 0.5],
    showgrid: false,
    ticklabelstandoff: 6,
  };
}

export function rowAxis(labels, width) {
  return { ...labelAxis(labels, Math.min(300, width * 0.36)), range: [labels.length - 0.5, -0.5] };
}

/** Sets the marks that share a projection side by side. `most` is how many share the fullest. */
export function dodged(marks) {
  const sharing = Map.groupBy(marks, (mark) => mark.projection);
  const most = Math.max(1, ...[...sharing.values()].map((group) => group.length));
  function level(mark) {
    const group = sharing.get(mark.projection);
    return mark.projection + (0.7 * (group.indexOf(mark) - (group.length - 1) / 2)) / most;
  }
  return { level, most };
}

/** Whether the values are positive and span so much that a linear axis would hide most of them. */
export function spansDecades(values) {
  const finite = values.filter(Number.isFinite);
  const least = finite.reduce((a, b) => Math.min(a, b), Infinity);
  return least > 0 && finite.some((value) => value > 100 * least);
}

/** Logarithmic where that helps, with ticks at whole decades only. */
export function valueAxis({ heading, unit }, values) {
  if (unit === "dB" || !spansDecades(values)) return { title: heading };
  const decades = values
    .filter(Number.isFinite)
    .map(Math.log10)
    .sort((a, b) => a - b);
  return { title: heading, type: "log", dtick: Math.ceil((decades.at(-1) - decades[0]) / 5) };
}

function themed({ xaxis = {}, yaxis = {}, ...layout }, width) {
  const axis = ({ title, ...own }) => ({
    type: "linear",
    fixedrange: true,
    automargin: true,
    zeroline: false,
    ticks: "",
    ticklabelstandoff: 4,
    gridcolor: colour("line"),
    exponentformat: "e",
    title: { text: title, standoff: 8, font: { size: 12 } },
    ...own,
  });
  return {
    width,
    margin: { l: 8, r: 12, t: 6, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("soft") },
    showlegend: false,
    hovermode: "closest",
    dragmode: false,
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...layout,
  };
}

// A popover, so that it shows above the dialog as well.
const tip = document.body.appendChild(el("div.tip", { popover: "manual", role: "status" }));
export const hideTip = () => tip.togglePopover(false);
addEventListener("wheel", hideTip, { passive: true });

/** `lines` are a name, and then plain text. */
export function showTip([name, ...lines], x, y) {
  fill(
    tip,
    el("div.name", name),
    lines.map((line) => (line && el("div", line)) || null),
  );
  tip.style.left = "0";
  tip.togglePopover(true);
  const below = y + 16 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${below ? y + 16 : y - 12 - tip.offsetHeight}px`;
}

function draw(node) {
  const state = live.get(node);
  state.width = node.clientWidth;
  if (!state.width) return;
  const { traces, layout } = state.build(state.width);
  const quiet = traces.map((trace) => ({ hoverinfo: "none", ...trace }));
  Plotly.react(node, quiet, themed(layout, state.width), { displayModeBar: false });
  if (state.listening) return;
  state.listening = true;
  node.on("plotly_unhover", hideTip);
  node.on("plotly_hover", ({ points, event }) => {
    const lines = state.describe(points[0]);
    if (lines) showTip(lines, event.clientX, event.clientY);
  });
  node.on("plotly_click", ({ points }) => state.open?.(points[0]));
}

// Drawing changes a chart's height, which an observer must not do from within its own call.
const widths = new ResizeObserver((entries) =>
  requestAnimationFrame(() => {
    for (const { target } of entries) {
      if (live.has(target) && live.get(target).width !== target.clientWidth) draw(target);
    }
  }),
);

/** Drawn once it is in the page, and again whenever its width or the theme changes. */
export function chart(label, build, describe, open) {
  const node = el(open ? "div.chart.opens" : "div.chart", { role: "img", "aria-label": label });
  live.set(node, { build, describe, open });
  widths.observe(node);
  return node;
}

/** Fills a node and draws its charts at once, so that the page does not jump. */
export function fillWithCharts(parent, ...contents) {
  hideTip();
  for (const node of parent.querySelectorAll(".chart")) {
    widths.unobserve(node);
    live.delete(node);
    Plotly.purge(node);
  }
  fill(parent, contents).querySelectorAll(".chart").forEach(draw);
}

export function redrawCharts() {
  palette.clear();
  [...live.keys()].forEach(draw);
}
