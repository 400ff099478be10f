// Axes for plotly: their labels, their scales, and where marks sit on them.

import { el } from "./dom.js";

export const FONT = { family: getComputedStyle(document.body).fontFamily, size: 12 };
const pen = Object.assign(el("canvas").getContext("2d"), { font: `${FONT.size}px ${FONT.family}` });

/** Text between two dollars would be taken for TeX. */
export const escaped = (text) => text.replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

const textPx = (text) => pen.measureText(text).width;

/** The end of a name says the most. */
function shortened(text, roomPx) {
  if (textPx(text) <= roomPx) return text;
  const letters = [...text.slice(-400)].slice(-Math.ceil(roomPx / 3));
  while (letters.length > 1 && textPx(`\u2026${letters.join("")}`) > roomPx) letters.shift();
  return `\u2026${letters.join("")}`;
}

/** Names that would end alike lose the end that they share. */
function toldApart(labels, roomPx) {
  const texts = labels.map((label) => shortened(label, roomPx));
  for (const alike of Map.groupBy(labels.keys(), (n) => texts[n]).values()) {
    const words = alike.map((n) => labels[n].slice(-400).split(/(?=[./])/));
    const shares = (count) => words.every((own) => own.at(-count) === words[0].at(-count));
    let cut = 0;
    while (alike.length > 1 && cut + 1 < words[0].length && shares(cut + 1)) cut++;
    if (!cut) continue;
    // The last word stays, since other names may differ from these only in that.
    const start = (own) => `${own.slice(0, -cut).join("")}\u2026`;
    const last = cut > 1 ? words[0].at(-1).slice(1) : "";
    const lastFits = textPx(last) < roomPx / 2;
    alike.forEach((n, k) => (texts[n] = shortened(start(words[k]) + (lastFits ? last : ""), roomPx)));
  }
  return texts;
}

/** Labels at 0, 1, 2 and so on, each within `roomPx`. */
function labelAxis(labels, roomPx) {
  const texts = toldApart(labels, roomPx);
  const widestPx = Math.max(0, ...texts.map(textPx));
  return { tickvals: [...labels.keys()], ticktext: texts.map(escaped), widestPx };
}

export function rowAxis(labels, width) {
  const axis = labelAxis(labels, Math.min(300, width * 0.36));
  return { ...axis, range: [labels.length - 0.5, -0.5], showgrid: false };
}

/** With as many of its labels as fit, and always the last. */
export function columnAxis(labels, plotPx) {
  const { tickvals, ticktext } = labelAxis(labels, 130);
  const [last, cellPx] = [labels.length - 1, plotPx / labels.length];
  const cells = (some) => Math.ceil((labelAxis(some, 130).widestPx + 7) / cellPx);
  const [every, lastCells] = [cells(labels.slice(0, -1)), cells(labels.slice(-1))];
  const fits = (n) => n === last || (n % every === 0 && last - n >= (every + lastCells - 1) / 2);
  return {
    tickvals: tickvals.filter(fits),
    ticktext: ticktext.filter((_, n) => fits(n)),
    range: [-0.5, last + 0.5],
    showgrid: false,
    tickangle: 0,
    overhangPx: (labelAxis(labels.slice(-1), 130).widestPx - cellPx) / 2,
  };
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
