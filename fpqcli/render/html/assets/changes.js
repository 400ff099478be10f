// The ranking of what got worse over the steps.

import { commas, counted, el, figureTable, fill, section } from "./dom.js";
import { report } from "./data.js";
import { trendLink } from "./trends.js";

/** At first the table has the alarms, up to the second number, and no fewer rows than the first. */
const [LEAST_CHANGES, MOST_CHANGES] = [5, 12];
const CHANGE_HEADS = ["tensor", "change", "began at step", "was, and at worst", "hot channels or token"];

function changeLine({ name, rank, signal, alarm, step, case: format, figures, hot, token, others }) {
  const hasRanks = report.changes.rows.some((row) => row.rank !== rank);
  const badge = el(alarm ? "span.badge.error" : "span.badge.info", alarm ? "alarm" : "drift");
  return [
    [badge, " ", trendLink(name), hasRanks && ` on rank ${rank}`],
    [el("b", signal), others.length > 0 && el("div.note", `also ${others.join(", ")}`)],
    commas(step),
    [figures, el("div.note", format)],
    token || hot.slice(0, 4).join(", ") + (hot.length > 4 ? ", ..." : "") || "-",
  ];
}

export function changesSection() {
  const { rows, count, alarms, isOneStep, words } = report.changes;
  if (!count) {
    const note = words && el("p.note", words);
    const why = isOneStep ? "There is only one step so far, so nothing was compared." : null;
    return section("changes", "What changed", null, el("p", why ?? "Nothing got worse."), note);
  }
  const body = el("div.stack.wordy");
  function list(length) {
    const heads = CHANGE_HEADS.map((heading) => ({ heading }));
    const left = rows.length - length;
    fill(
      body,
      figureTable("Changes", heads, rows.slice(0, length).map(changeLine)),
      left > 0 && el("p", el("button", { onclick: () => list(rows.length) }, `Show ${left} more`)),
      left <= 0 &&
        count > rows.length &&
        el("p.capped", `${commas(count - rows.length)} more are not on this page. --json has all.`),
    );
  }
  list(Math.max(LEAST_CHANGES, Math.min(alarms, MOST_CHANGES)));
  return section(
    "changes",
    "What changed",
    el("span.note", alarms ? counted(alarms, "alarm") : "No alarm"),
    body,
    el(
      "p.note",
      "An alarm means that quantization is doing lasting harm, or soon will. Drift is any other " +
        "change, and every healthy run has some. Choose a name to see its steps. ",
      words,
    ),
  );
}
