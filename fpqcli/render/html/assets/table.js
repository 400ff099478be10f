// Every row, to sort and filter. Only one page of them is ever in the document.

import {
  cell,
  checkbox,
  commas,
  counted,
  el,
  fill,
  menu,
  scrolling,
  section,
  withStorage,
} from "./dom.js";
import {
  caseSwatch,
  choose,
  columns,
  detailed,
  failedAt,
  nameLink,
  nanBadge,
  positions,
  report,
  resultBadge,
  textAt,
} from "./data.js";
import { matcher } from "./filter.js";

const PAGE_ROWS = 25;
const TABLE_KEY = `fpq-table ${location.pathname}`;

/** The filter and the order that this tab had, if it has only been reloaded. */
function keptView() {
  const isReload = performance.getEntriesByType("navigation")[0]?.type === "reload";
  return (isReload && withStorage(() => JSON.parse(sessionStorage.getItem(TABLE_KEY)))) || {};
}

/** Rows without the figure come last, whichever way it is sorted. */
function sortedBy({ values }, direction, rows) {
  const order = (a, b) =>
    a === b ? 0 : a === null ? 1 : b === null ? -1 : a < b ? -direction : direction;
  return rows.toSorted((a, b) => order(values[a], values[b]));
}

/** The first click puts the worst first, or else the largest. Text and steps rise. */
function firstDirection({ key, numeric, better }) {
  return !numeric || better === "higher" || key === "step" || key === "rank" ? 1 : -1;
}

function tableCell(column, position) {
  const { key, heading, numeric, text } = column;
  if (key === "name") return el("td.text.whole", nameLink(position), nanBadge(position));
  if (key === "format") return cell("td.text", heading, caseSwatch(report.table.case[position]));
  if (key === "passed") return cell("td.text", heading, resultBadge(position));
  return cell(numeric ? "td" : "td.text", heading, text[position]);
}

function limitsNote() {
  const { rowCount } = report.table;
  const lines = [
    positions.length < rowCount &&
      `This table holds ${commas(positions.length)} of ${counted(rowCount, "row")}, the worst tensors among them. ` +
        "The totals and charts cover every row, and --output FILE.csv lists them all.",
    detailed.tensorCount < report.measured &&
      `Scales and blocks are kept for the worst ${commas(detailed.tensorCount)} of ${counted(report.measured, "tensor")}.`,
    report.table.columns.some((column) => !column.text) &&
      "With so many rows, only the main columns are kept.",
  ].filter(Boolean);
  return lines.length > 0 && el("p.capped", lines.join(" "));
}

export function tableSection() {
  const anyFailed = positions.some(failedAt);
  const every = [...columns.values()].filter((column) => column.text);
  const main = report.table.leading.map((key) => columns.get(key));
  const kept = keptView();
  const state = { text: "", format: "", failedOnly: false, wide: false, page: 0, ...kept.state };
  // The file may have been written again since, with other rows.
  state.failedOnly &&= anyFailed;
  if (state.format >= report.cases.length) state.format = "";
  const closeness = report.heading.command === "diff" && columns.get("sqnr_db");
  const usual = closeness?.values ? sortedBy(closeness, 1, positions) : positions;
  const [head, body, status] = [el("tr"), el("tbody"), el("p.note", { role: "status" })];
  // A button that is truly disabled would lose the focus.
  function turn(label, by) {
    const onclick = () => button.ariaDisabled === "true" || update({ page: state.page + by });
    const button = el("button", { onclick }, label);
    return button;
  }
  const [previous, next] = [turn("Previous", -1), turn("Next", 1)];
  const shown = () => (state.wide ? [...new Set([...main, ...every])] : main);
  let sorted = usual;
  let sorting = {};

  function sortBy(column, direction) {
    direction ??= sorting.column === column ? -sorting.direction : firstDirection(column);
    sorting = { column, direction };
    sorted = sortedBy(column, direction, usual);
    update({});
  }

  function drawHead() {
    const heading = (column) => {
      const button = el("button", { onclick: () => sortBy(column) }, column.heading);
      const title = column.meaning ? `${column.key}: ${column.meaning}` : null;
      return el(column.numeric ? "th" : "th.text", { scope: "col", title }, button);
    };
    fill(head, shown().map(heading));
  }

  function line(position) {
    const onclick = (event) =>
      event.target.closest("button") || !getSelection().isCollapsed || choose(position);
    return el(
      "tr.opens",
      { onclick },
      shown().map((column) => tableCell(column, position)),
    );
  }

  function update(change) {
    Object.assign(state, { page: 0 }, change);
    if ("wide" in change) drawHead();
    shown().forEach((column, n) => {
      const way = sorting.direction > 0 ? "ascending" : "descending";
      head.children[n].ariaSort = column === sorting.column ? way : null;
    });
    const view = { state, key: sorting.column?.key, direction: sorting.direction };
    withStorage(() => sessionStorage.setItem(TABLE_KEY, JSON.stringify(view)));
    const matches = matcher(state.text);
    const rows = sorted.filter(
      (p) =>
        (state.format === "" || report.table.case[p] === Number(state.format)) &&
        (!state.failedOnly || failedAt(p)) &&
        matches(textAt("name", p)),
    );
    const start = state.page * PAGE_ROWS;
    const stop = Math.min(start + PAGE_ROWS, rows.length);
    fill(body, rows.slice(start, stop).map(line));
    const span = `${commas(start + 1)} to ${commas(stop)} of ${counted(rows.length, "row")}`;
    status.textContent = rows.length ? span : "No row matches.";
    previous.ariaDisabled = start === 0;
    next.ariaDisabled = stop === rows.length;
  }

  update({ wide: state.wide });
  const results = columns.get("passed");
  if (columns.get(kept.key)?.values) sortBy(columns.get(kept.key), kept.direction);
  else if (results?.text.some((result) => result !== "passed")) sortBy(results);
  const search = el("input", {
    type: "search",
    value: state.text,
    placeholder: "Filter: layers.*.mlp -gate",
    "aria-label": "Filter by name",
    title: "Every word must occur in the name. * is any text, and -word leaves names out.",
    oninput: (event) => update({ text: event.target.value }),
  });
  const formats = [["", "all"], ...report.cases.entries()];
  return section(
    "tensors",
    "Tensors",
    [
      search,
      report.cases.length > 1 &&
        menu("Format", formats, (format) => update({ format }), state.format),
      anyFailed &&
        checkbox("Failed only", (failedOnly) => update({ failedOnly }), state.failedOnly),
      every.length > main.length &&
        checkbox("All columns", (wide) => update({ wide, page: state.page }), state.wide),
    ],
    limitsNote(),
    scrolling("Tensors", el("table.stacks.sorts", el("thead", head), body)),
    el("div.pager", status, previous, next),
  );
}
