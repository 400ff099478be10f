// One tensor: its figures, its findings and its blocks, in each of its formats.

import { choices, commas, el, figureList } from "./dom.js";
import {
  caseSwatch,
  columns,
  detailAt,
  detailed,
  nanBadge,
  report,
  resultBadge,
  series,
  siblings,
  textAt,
} from "./data.js";
import { fillWithCharts } from "./chart.js";
import { findingsAbout } from "./findings.js";
import { firstDifference } from "./difference.js";
import { errorMap } from "./error_map.js";
import { scaleHistogram } from "./scale_histogram.js";
import { trendFigure } from "./trends.js";
import { worstBlocks } from "./worst_blocks.js";

const SHEET_GROUPS = ["Output", "Error", "Scales", "Values", "Size", "Identity"];

function blockFigures(detail, tone, firstBlock, onBlock) {
  if (!detail) {
    const why =
      `Scales and blocks are kept for the worst ${commas(detailed.tensorCount)} tensors, and this is not among them. ` +
      "To see them, write a report with --tensor and its name.";
    return detailed.tensorCount < report.measured && el("p.capped", why);
  }
  if (detail.difference) return firstDifference(detail.difference);
  const [blocks, chooseBlock] = detail.blocks?.length
    ? worstBlocks(detail.blocks, tone, firstBlock, onBlock)
    : [];
  return [
    detail.counts &&
      el(
        "div.columns",
        scaleHistogram(detail, tone),
        detail.map && errorMap(detail.map, detail.blocks, chooseBlock),
      ),
    detail.why && el("p.note", detail.why),
    blocks,
  ];
}

function rowContents(position, detail, block, onBlock) {
  const first = detail?.blocks?.findIndex(({ index }) => String(index) === block) ?? -1;
  const missing =
    `The address names block ${block}, which is not among the worst blocks that this report ` +
    `keeps. fpq stats with --block ${block} shows it.`;
  const figures = (some) =>
    some
      .map((column) => ({
        ...column,
        text: textAt(column.key, position) ?? detail?.figures[column.key],
      }))
      .filter(({ key, text }) => text !== undefined && text !== "-" && key !== "name");
  const main = report.table.leading.map((key) => columns.get(key)).filter((column) => column.unit);
  const groups = Map.groupBy(figures([...columns.values()]), (figure) => figure.group);
  const sheet = SHEET_GROUPS.filter((name) => groups.has(name)).map((name) =>
    el("div", el("h3", name), figureList("dl", groups.get(name))),
  );
  return [
    block !== undefined && first < 0 && el("p.capped.notice", missing),
    figures(main).length > 0 && figureList("dl.figures.key", figures(main)),
    trendFigure(textAt("name", position), "Over the steps"),
    blockFigures(detail, series(report.table.case[position]), Math.max(0, first), onBlock),
    el("div.columns.sheet", sheet),
  ];
}

/** `onShown` hears of each row and block that it comes to show. */
export function tensorView({ position: first, block: firstBlock, notice }, button, onShown) {
  const rows = siblings(first);
  const body = el("div.tensor");
  let latest;
  async function show(position, block, note) {
    latest = position;
    body.ariaBusy = true;
    const detail = await detailAt(position);
    if (latest !== position || !body.isConnected) return;
    onShown(position);
    const contents = rowContents(position, detail, block, (index) => onShown(position, index));
    fillWithCharts(body, note && el("p.capped.notice", note), contents);
    body.ariaBusy = false;
  }
  show(first, firstBlock, notice);
  const label = (p) => [
    caseSwatch(report.table.case[p]),
    columns.has("passed") && [" ", resultBadge(p)],
  ];
  const facts = ["shape", "dtype"]
    .map((key) => textAt(key, first))
    .filter((text) => text && text !== "-");
  const title = el("h2.name", { id: "tensor-title" }, textAt("name", first));
  return el(
    "div.tensor",
    el("header", el("div", title, el("p.soft", facts.join(" \u00b7 "), nanBadge(first))), button),
    el(
      "div.tabs",
      choices(rows.map(label), rows.indexOf(first), (n) => show(rows[n])),
    ),
    button && findingsAbout(rows),
    body,
  );
}
