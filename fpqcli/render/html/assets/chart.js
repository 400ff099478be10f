// The one way into plotly. It reads markup and templates in the text that it is given, so tips and
// legends are our own elements, and the only names that reach it are the escaped ticks of axes.js.

import { el, fill } from "./dom.js";
import { FONT } from "./axes.js";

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

/** Margins are worked out here, since plotly draws a chart again for each one that it adjusts. */
function themed({ xaxis = {}, yaxis = {}, margin, ...layout }, width) {
  const [l, r] = [12 + (yaxis.widestPx ?? 58), Math.max(14, 2 + (xaxis.overhangPx ?? 0))];
  const axis = ({ title, ...own }) => ({
    type: "linear",
    fixedrange: true,
    zeroline: false,
    ticks: "",
    ticklabelstandoff: 4,
    gridcolor: colour("line"),
    exponentformat: "e",
    title: { text: title, standoff: 6, font: { size: FONT.size } },
    ...own,
  });
  return {
    width,
    margin: { l, r, t: 8, b: 44, autoexpand: false, ...margin },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { ...FONT, color: colour("soft") },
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

// A finger never hovers, so a tap shows the tip, and the next touch hides it.
let lastPress;
function onPress(event) {
  lastPress = event;
  if (event.pointerType === "touch") hideTip();
}
addEventListener("pointerdown", onPress, { capture: true });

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
  function explain([point], { clientX, clientY }) {
    const lines = state.describe(point);
    if (lines) showTip(lines, clientX, clientY);
  }
  node.on("plotly_unhover", hideTip);
  node.on("plotly_hover", ({ points, event }) => explain(points, event));
  node.on("plotly_click", ({ points }) => {
    explain(points, lastPress);
    state.open?.(points[0]);
  });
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
