// A block's elements side by side, in as many runs as the width needs for all of them to be seen.

import { el, fill } from "./dom.js";

/** The width of a character of the table's type, and the padding of a cell. */
const [LETTER_PX, PADDING_PX] = [6.8, 8];
const RUNS = [16, 8, 4, 2];

const widthOf = (texts) => PADDING_PX + LETTER_PX * Math.max(...texts.map((text) => text.length));

/** `lines` are pairs of a heading and a text for each element. */
export function elementTable(lines, isMarked) {
  const table = el("table.elements");
  const headingPx = widthOf(lines.map(([heading]) => heading));
  const cellPx = widthOf(lines.flatMap(([, texts]) => texts));
  const elements = [...lines[0][1].keys()];
  function run(own) {
    const cell = (texts) => (n) => el(isMarked(n) ? "td.marked" : "td", texts[n]);
    const line = ([heading, texts]) =>
      el("tr", el("th.text", { scope: "row" }, heading), own.map(cell(texts)));
    return el("tbody", lines.map(line));
  }
  let across;
  function layOut(width) {
    const fitting = RUNS.find((count) => headingPx + count * cellPx <= width) ?? 1;
    if (fitting === across) return;
    across = fitting;
    const starts = elements.filter((n) => n % across === 0);
    fill(
      table,
      starts.map((start) => run(elements.slice(start, start + across))),
    );
  }
  layOut(Math.min(innerWidth, 1080) - 50);
  // This has no height, so laying the table out does not call the observer again.
  const ruler = el("div");
  new ResizeObserver(() => ruler.isConnected && layOut(ruler.clientWidth)).observe(ruler);
  return el("div", ruler, table);
}
