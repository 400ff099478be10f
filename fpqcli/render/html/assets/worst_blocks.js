// A tensor's worst blocks, and the elements of one of them.

import { cell, choices, commas, el, scrolling, swatch } from "./dom.js";
import { columnAxis } from "./axes.js";
import { chart, colour, fillWithCharts } from "./chart.js";
import { elementTable } from "./elements.js";

/** Where an element is in the matrix, by whichever of its coordinates varies. */
function places({ rows: [top, bottom], cols: [left, right], offsets }) {
  const row = (n) => top + Math.floor(n / (right - left));
  const col = (n) => left + (n % (right - left));
  if (bottom - top === 1) return ["column", offsets.map((n) => `${col(n)}`)];
  if (right - left === 1) return ["row", offsets.map((n) => `${row(n)}`)];
  return ["row,column", offsets.map((n) => `${row(n)},${col(n)}`)];
}

function elementsOf(block, tone) {
  const [axis, labels] = places(block);
  const x = labels.map((_, n) => n);
  const build = (width) => ({
    traces: [
      { type: "bar", x, y: block.values.map(Number), marker: { color: colour("neutral") } },
      {
        x,
        y: block.decoded.map(Number),
        mode: "markers",
        marker: { color: colour(tone), size: 8, symbol: "diamond" },
      },
    ],
    layout: {
      height: 190,
      hovermode: "x",
      bargap: 0.45,
      xaxis: { ...columnAxis(labels, width - 84), title: axis },
      yaxis: { zeroline: true, zerolinecolor: colour("soft") },
    },
  });
  const describe = ({ pointNumber: n }) => [
    `${axis} ${labels[n]}`,
    `value ${block.values[n]}`,
    `decoded ${block.decoded[n]} (code ${block.codes[n]})`,
  ];
  const lines = [
    [axis, labels],
    ["value", block.values],
    ["code", block.codes],
    ["decoded", block.decoded],
    ["error", block.misses],
  ];
  const size = (block.rows[1] - block.rows[0]) * (block.cols[1] - block.cols[0]);
  return [
    el(
      "div.top",
      el("h3", `Block ${block.index}`),
      el("div.legend", swatch("neutral", "value"), swatch(tone, "decoded")),
    ),
    chart(`Values of block ${block.index}, and what they decode to`, build, describe),
    elementTable(lines, (n) => n === block.largest),
    el(
      "p.note",
      "The element with the largest error is in red.",
      size > labels.length &&
        ` These are the ${labels.length} of its ${commas(size)} elements with most error.`,
    ),
  ];
}

/** The figure, and a function that chooses one of its blocks. `onBlock` hears of each choice. */
export function worstBlocks(blocks, tone, first, onBlock) {
  const body = el("div.stack");
  const show = (n) => {
    lines.forEach((line, other) => line.classList.toggle("chosen", other === n));
    fillWithCharts(body, elementsOf(blocks[n], tone));
    onBlock(blocks[n].index);
  };
  const buttons = choices(
    blocks.map((_, n) => String(n + 1)),
    first,
    show,
  );
  const headings = [
    "block",
    "rows",
    "columns",
    "squared error",
    "% of all error",
    "MSE",
    "amax",
    "scale",
    "byte",
  ];
  const lines = blocks.map((b, n) => {
    const cells = [
      b.index,
      b.rows.join(":"),
      b.cols.join(":"),
      b.error,
      b.share,
      b.mse,
      b.amax,
      b.scale,
      b.byte,
    ];
    const onclick = (event) => event.target.closest("button") || buttons[n].click();
    return el(
      "tr.opens",
      { onclick },
      el("td.text", buttons[n]),
      cells.map((text, at) => cell("td", headings[at], String(text))),
    );
  });
  show(first);
  const head = el(
    "tr",
    el("th.text", "rank"),
    headings.map((text) => el("th", text)),
  );
  const table = scrolling(
    "Worst blocks",
    el("table.blocks.stacks", el("thead", head), el("tbody", lines)),
  );
  return [
    el("figure.stack", el("figcaption", el("h3", "Worst blocks")), table, body),
    (n) => buttons[n].click(),
  ];
}
