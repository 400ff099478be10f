// Where one variant of a model goes most wrong: its layers' inputs, and its worst tokens.

import { choices, el, figureTable, fill, section } from "./dom.js";
import { ownVariants, variantSwatch } from "./quality.js";
import { ruleBlock } from "./recipes.js";

function worstLayers(verb, layers, meaning) {
  const heads = [{ heading: "layer" }, { heading: "% of inputs" }];
  const lines = layers.map(([name, share]) => [el("span.name", name), share]);
  return el(
    `div.stack.${verb}`,
    el("h3", `Layers that ${verb} most`),
    lines.length ? figureTable(`Layers that ${verb}`, heads, lines) : el("p", "None does."),
    el("p.note", meaning),
  );
}

function worstToken({ context, reference_token, variant_token, kl, place }) {
  const pick = (who, token) => el("span", el("span.soft", `${who} `), el("code.token", token));
  return el(
    "li",
    el("code.passage", context),
    el(
      "div.picked",
      pick("original", reference_token),
      pick("variant", variant_token),
      el("span", el("span.soft", "KL "), el("b", kl)),
      el("span.note", place),
    ),
  );
}

function damageOf({ weightOnly, clips, flushes, tokens, shares, rules }) {
  return [
    shares !== "" && el("p", shares, " The map of layers below shows each one's share."),
    rules && ruleBlock(rules),
    weightOnly
      ? el("p.note", "Its inputs stay in high precision, so none is clipped or flushed.")
      : el(
          "div.columns",
          worstLayers("clip", clips, "An input clips if it is too large for its scale."),
          worstLayers(
            "flush",
            flushes,
            "An input is flushed if it is so small that it becomes zero.",
          ),
        ),
    tokens.length > 0 && [
      el("h3", "Worst tokens"),
      el(
        "p.note",
        "The text before each of the positions with the largest KL, and the token that each model " +
          "then finds likeliest.",
      ),
      el("ul.tokens", tokens.map(worstToken)),
    ],
  ];
}

export function damageSection() {
  const variants = ownVariants();
  const body = el("div.stack");
  const show = (n) => fill(body, damageOf(variants[n]));
  const losses = variants.map(({ kl }) => kl ?? Infinity);
  const worst = losses.indexOf(Math.max(...losses));
  show(worst);
  const tabs = el("div.tabs", choices(variants.map(variantSwatch), worst, show));
  return section("damage", "Where it goes wrong", tabs, body);
}
