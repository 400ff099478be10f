// One tensor: in a dialog when it is chosen, or in the page when it is the only one.

import { choices, commas, el, figureList } from "./dom.js";
import {
  caseSwatch,
  columns,
  detailAt,
  detailed,
  failedAt,
  positions,
  report,
  series,
  siblings,
  textAt,
} from "./data.js";
import { fillWithCharts, hideTip } from "./chart.js";
import { findingsAbout } from "./findings.js";
import { resultBadge } from "./table.js";
import { errorMap, scaleHistogram } from "./tensor_charts.js";
import { worstBlocks } from "./worst_blocks.js";

const SHEET_GROUPS = ["Output", "Error", "Scales", "Values", "Size", "Identity"];

function blockFigures(detail, tone) {
  if (!detail) {
    const why =
      `Scales and blocks are kept for the worst ${commas(detailed.tensorCount)} tensors, and this is not among them. ` +
      "To see them, write a report with --tensor and its name.";
    return detailed.tensorCount < report.measured && el("p.capped", why);
  }
  const [blocks, chooseBlock] = detail.blocks?.length ? worstBlocks(detail.blocks, tone) : [];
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

async function rowContents(position) {
  const detail = await detailAt(position);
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
    figures(main).length > 0 && figureList("dl.figures.key", figures(main)),
    blockFigures(detail, series(report.table.case[position])),
    el("div.columns.sheet", sheet),
  ];
}

/** `onRow` hears of each row that it comes to show. */
function tensorView(first, button, onRow) {
  const rows = siblings(first);
  const body = el("div.tensor");
  let latest;
  async function show(position) {
    latest = position;
    body.ariaBusy = true;
    const contents = await rowContents(position);
    if (latest !== position || !body.isConnected) return;
    fillWithCharts(body, contents);
    body.ariaBusy = false;
    onRow?.(position);
  }
  show(first);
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
    el("header", el("div", title, el("p.soft", facts.join(" \u00b7 "))), button),
    el(
      "div.tabs",
      choices(rows.map(label), rows.indexOf(first), (n) => show(rows[n])),
    ),
    button && findingsAbout(rows),
    body,
  );
}

export function onlyTensorSection() {
  const loss = (p) => (failedAt(p) ? Infinity : (columns.get("mse")?.values[p] ?? 0));
  const worst = positions.reduce((a, b) => (loss(b) > loss(a) ? b : a));
  const node = el("section.panel", { id: "tensor" }, tensorView(worst));
  document.addEventListener("choose", ({ detail: position }) => {
    node.querySelectorAll(".tabs button")[position].click();
    node.scrollIntoView();
  });
  return node;
}

/** The address names the row that is open, so that it can be sent to someone. */
export function tensorDialog() {
  const address = (hash) => history.replaceState(null, "", hash);
  const dialog = el("dialog", {
    "aria-labelledby": "tensor-title",
    onclick: (event) => event.target === dialog && dialog.close(),
    onclose: () => {
      if (dialog.open) return;
      fillWithCharts(dialog);
      address(location.href.split("#")[0]);
    },
  });
  function open(position) {
    const close = el("button", { onclick: () => dialog.close() }, "Close");
    fillWithCharts(
      dialog,
      tensorView(position, close, (row) => address(`#row-${row}`)),
    );
    dialog.showModal();
    dialog.scrollTop = 0;
    hideTip();
  }
  function follow() {
    const position = Number(/^#row-(\d+)$/.exec(location.hash)?.[1]);
    if (position < positions.length) open(position);
  }
  document.addEventListener("choose", (event) => open(event.detail));
  addEventListener("hashchange", follow);
  document.body.append(dialog);
  follow();
}
