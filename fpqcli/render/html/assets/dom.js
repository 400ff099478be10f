// Builds elements. Strings only ever become text nodes, so no name can become markup.

/** `el("p.note", {title}, "text", child)`. Attributes are optional, and `onclick` is a listener. */
export function el(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = contents[0]?.constructor === Object ? contents.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  return fill(node, contents);
}

/** Replaces a node's children. Null and false stand for nothing. */
export function fill(node, ...contents) {
  node.replaceChildren(...contents.flat(Infinity).filter((item) => item != null && item !== false));
  return node;
}

export const commas = (count) => count.toLocaleString("en-US");
export const counted = (count, noun) => `${commas(count)} ${noun}${count === 1 ? "" : "s"}`;

/** For the ends of a colour scale. Figures of the report come as text already. */
export function brief(value) {
  const size = Math.abs(value);
  if (size === 0 || (size >= 0.01 && size < 1e4)) return String(Number(value.toPrecision(3)));
  return value.toExponential(2);
}

export function section(id, title, controls, ...contents) {
  const top = el("div.top", el("h2", { id: `${id}-title` }, title), controls);
  return el("section.panel", { id, "aria-labelledby": `${id}-title` }, top, contents);
}

/** `options` are pairs of a value and a label. */
export function menu(label, options, onChange, first) {
  const item = ([value, text]) =>
    el("option", { value, selected: String(value) === first ? "" : null }, text);
  const items = options.map(item);
  const onchange = (event) => onChange(event.target.value);
  return el("label", label, el("select", { onchange, "aria-label": label }, items));
}

export function checkbox(label, onChange, isChecked) {
  const onchange = (event) => onChange(event.target.checked);
  const checked = isChecked ? "" : null;
  return el("label", el("input", { type: "checkbox", checked, onchange }), label);
}

/** Makes a long list of buttons one stop of the Tab key. The arrow keys move within it. */
export function roving(buttons) {
  const stopAt = (chosen) => buttons.forEach((b) => (b.tabIndex = b === chosen ? 0 : -1));
  buttons.forEach((button, n) => {
    button.addEventListener("focus", () => stopAt(button));
    button.addEventListener("keydown", (event) => {
      const next = buttons[moved(n, event.key, buttons.length)];
      if (!next) return;
      event.preventDefault();
      next.focus();
    });
  });
  stopAt(buttons.find((button) => button.ariaPressed === "true") ?? buttons[0]);
  return buttons;
}

/** The place that a key leads to in a list of `count`, or undefined for any other key. */
export function moved(place, key, count) {
  const [before, after] = [Math.max(0, place - 1), Math.min(count - 1, place + 1)];
  const ends = { Home: 0, End: count - 1 };
  return { ArrowLeft: before, ArrowUp: before, ArrowRight: after, ArrowDown: after, ...ends }[key];
}

/** Buttons of which one is pressed. */
export function choices(labels, first, onChange) {
  const press = (chosen) => buttons.forEach((b, n) => b.setAttribute("aria-pressed", n === chosen));
  const choose = (n) => {
    press(n);
    onChange(n);
  };
  const buttons = labels.map((label, n) => el("button", { onclick: () => choose(n) }, label));
  press(first);
  return buttons;
}

export const dot = (colour) => el("span.dot", { style: `background: var(--${colour})` });
export const swatch = (colour, label) => el("span", dot(colour), label);
export const ramp = (from, to) => el("span.scale", from, el("span.ramp"), to);

export function figureList(selector, figures) {
  const item = (f) =>
    el("div", { title: f.meaning || null }, el("dt", f.heading), el("dd", f.text));
  return el(selector, figures.map(item));
}

/** A cell that repeats its column's heading on a narrow screen, where rows are stacked. */
export const cell = (selector, heading, ...contents) =>
  el(selector, { "data-heading": heading }, contents);

/** A wide table scrolls by itself, and can be scrolled from the keyboard. */
export function scrolling(label, table) {
  return el("div.scroll", { tabindex: 0, role: "group", "aria-label": label }, table);
}

/** `heads` have a heading and a meaning. A row starts with its name, and the rest are figures. */
export function figureTable(label, heads, rows) {
  const head = (c, n) => el(n ? "th" : "th.text", { title: c.meaning || null }, c.heading);
  const line = ([name, ...texts]) =>
    el(
      "tr",
      el("td.text.whole", name),
      texts.map((text, n) => cell("td", heads[n + 1].heading, text)),
    );
  const top = el("thead", el("tr", heads.map(head)));
  return scrolling(label, el("table.stacks", top, el("tbody", rows.map(line))));
}

/** A browser may refuse storage to a file. A choice then lasts until the page is closed. */
export function withStorage(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
