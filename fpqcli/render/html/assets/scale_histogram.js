// How many of a tensor's blocks have each scale.

import { brief, counted, el } from "./dom.js";
import { chart, colour } from "./chart.js";

export function scaleHistogram({ scales, counts, binned }, tone) {
  const heading = el("figcaption", el("h3", "Block scales"));
  const total = counts.reduce((a, b) => a + b, 0);
  if (!total) return el("figure.stack", heading, el("p.note", "Every block decodes to zeros."));
  const octaves = scales.map((text) => Math.log2(Math.max(Number(text), 2 ** -149)));
  const gap = Math.min(
    1,
    ...octaves
      .slice(1)
      .map((x, n) => x - octaves[n])
      .filter((d) => d > 0),
  );
  const [low, high] = [Math.floor(octaves[0] - 0.5), Math.ceil(octaves.at(-1) + 0.5)];
  function build(width) {
    const every = Math.ceil((high - low + 1) / (width / 80));
    const tickvals = Array.from({ length: high - low + 1 }, (_, n) => low + n).filter(
      (n) => n % every === 0,
    );
    const barWidth = Math.max(0.85 * gap, (high - low) / 300);
    // Counts are on a log axis that starts below 1, so that a single stray block has a bar.
    const top = Math.log10(Math.max(...counts, 10)) + 0.1;
    return {
      traces: [
        { type: "bar", x: octaves, y: counts, width: barWidth, marker: { color: colour(tone) } },
      ],
      layout: {
        height: 300,
        hovermode: "x",
        xaxis: {
          title: "scale",
          range: [low, high],
          tickvals,
          ticktext: tickvals.map((n) => `2<sup>${n}</sup>`),
        },
        yaxis: { title: "blocks", type: "log", range: [-0.3, top], dtick: 1, tickformat: "~s" },
      },
    };
  }
  const describe = ({ pointNumber: n }) => [
    `${binned ? "scales from" : "scale"} ${scales[n]}`,
    `${counted(counts[n], "block")} (${brief((100 * counts[n]) / total)}%)`,
  ];
  const note = `${counted(total, "block")}, leaving out any that decode to zeros.`;
  return el(
    "figure.stack.histogram",
    heading,
    chart("Histogram of block scales", build, describe),
    el("p.note", note, binned && " There are four bins to an octave."),
  );
}
