// The heading, the verdict, and a card for each format.

import { dot, el, figureList } from "./dom.js";
import { nameLink, report, series } from "./data.js";

function card({ title, count, figures: [lead, ...figures], worst, caveat }) {
  const index = report.cases.indexOf(title);
  return el(
    "div.panel.card.stack",
    el("div.top", el("h2", index >= 0 && dot(series(index)), title), el("span.note", count)),
    lead &&
      el("p.lead", { title: lead.meaning }, el("b", lead.text), el("span.soft", lead.heading)),
    figureList("dl.figures", figures),
    caveat && el("p.capped", caveat),
    worst &&
      el(
        "p.worst",
        el("span.soft", `Worst ${worst.heading}, ${worst.text}: `),
        nameLink(worst.position),
      ),
  );
}

/** `lead` is a section that matters more than the cards. */
export function summarySection(lead) {
  const { source, facts, passed, verdict, because } = report.heading;
  const plan = (report.tradeoff ?? []).filter((point) => point.chosen);
  const cards = [...plan.map(({ figures }) => ({ title: "This plan", figures })), ...report.cards];
  const tone = passed ? "good" : "error";
  return el(
    "header",
    { id: "summary" },
    el("div", el("h1", source), el("p.soft", facts.join(" \u00b7 "))),
    verdict && el(`p.panel.verdict.${tone}`, el("strong", verdict), el("span", because)),
    report.context.length > 0 && figureList("dl.context", report.context),
    lead,
    cards.length > 0 &&
      el("div.cards", { style: cards.length === 4 ? "--least: 480px" : null }, cards.map(card)),
  );
}
