// The report, as Python packed it. A position is a row's place in the table's columns.

import { el, swatch } from "./dom.js";

async function inflate(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = binary.charCodeAt(n);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).text();
}

const unpack = async (text) => JSON.parse(await inflate(text));
const packedText = (name) => document.getElementById(`packed-${name}`).textContent;

// The page's policy lets this run because it names the script's hash.
document.head.append(el("script", await inflate(packedText("plotly"))));

export const report = await unpack(packedText("report"));
export const columns = new Map(report.table.columns.map((column) => [column.key, column]));
for (const column of columns.values()) {
  column.values &&= column.values.map((value) => (value === null ? null : Number(value)));
}

export const positions = report.table.tensor.map((_, position) => position);
export const textAt = (key, position) => columns.get(key)?.text?.[position];
export const valueAt = (key, position) => columns.get(key).values[position];
export const failedAt = (position) => textAt("passed", position) === "failed";

const RESULT_TONES = { passed: "good", "not compared": "warning", failed: "error" };
export const resultBadge = (position) =>
  el(`span.badge.${RESULT_TONES[textAt("passed", position)]}`, textAt("passed", position));

const spoilt = new Set(report.table.nonfinite);
export const nanBadge = (position) =>
  spoilt.has(position) && el("span.badge.error.nan", { title: "It holds NaN or Inf" }, "NaN");

export const siblings = (position) =>
  positions.filter((other) => report.table.tensor[other] === report.table.tensor[position]);

/** The two default formats have the same colours in every report, and the others share the rest. */
const USUAL_CASES = ["mxfp8", "nvfp4"];
const otherCases = report.cases.filter((label) => !USUAL_CASES.includes(label));
export function series(n) {
  const usual = USUAL_CASES.indexOf(report.cases[n]);
  return `series-${usual >= 0 ? usual : 2 + (otherCases.indexOf(report.cases[n]) % 8)}`;
}
export const caseSwatch = (n) => swatch(series(n), report.cases[n]);

export const choose = (position) =>
  document.dispatchEvent(new CustomEvent("choose", { detail: position }));

/** A tensor's name, which opens it if the page holds it. */
export function nameLink(position, name = textAt("name", position)) {
  if (position == null) return el("span.name", name);
  return el("button.name", { onclick: () => choose(position) }, name);
}

const [packIndex, ...packs] = packedText("details").split("\n");
export const detailed = await unpack(packIndex);
const packOf = new Map(detailed.positions.flatMap((held, n) => held.map((p) => [p, n])));

/** Undefined if the page had no room for it. */
export async function detailAt(position) {
  if (packOf.has(position)) return (await unpack(packs[packOf.get(position)]))[position];
}
