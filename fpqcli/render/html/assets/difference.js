// The first block in which the two sides of a diff differ.

import { commas, el, figureList } from "./dom.js";
import { elementTable } from "./elements.js";

export function firstDifference({ index, size, offsets, sides }) {
  const [a, b] = sides;
  const scales = sides.map(({ label, scale }) => ({ heading: `scale in ${label}`, text: scale }));
  const wholes = sides
    .filter(({ tensorScale }) => tensorScale)
    .map(({ label, tensorScale }) => ({ heading: `tensor scale in ${label}`, text: tensorScale }));
  const lines = [
    ["element", offsets],
    ...sides.map(({ label, codes }) => [label, codes]),
    ...sides.map(({ label, values }) => [`value in ${label}`, values]),
  ];
  return el(
    "figure.stack.difference",
    el("figcaption", el("h3", `Block ${index} is the first that differs`)),
    figureList("dl.figures", [...scales, ...wholes]),
    elementTable(lines, (n) => a.codes[n] !== b.codes[n]),
    el(
      "p.note",
      `The scales ${a.scale === b.scale ? "agree" : "differ"}. Codes that differ are in red.`,
      size > offsets.length && ` These are ${offsets.length} of its ${commas(size)} codes.`,
    ),
  );
}
