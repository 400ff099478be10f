// Where a tensor is shown: in a panel over the page, or in the page when it is the only one.

import { el, fill } from "./dom.js";
import { columns, failedAt, positions } from "./data.js";
import { addressOf, addressed } from "./address.js";
import { fillWithCharts, hideTip } from "./chart.js";
import { tensorView } from "./tensor.js";

const writeAddress = (position, block) =>
  history.replaceState(history.state, "", addressOf(position, block));

/** Says that the address names something that the page does not have. */
export const addressNotice = el("p.capped.notice", { role: "alert" });

/** Calls `show` now and whenever the address changes, with the tensor that it names if any. */
function followAddress(show) {
  function follow() {
    const wanted = addressed();
    const isFound = wanted.position !== undefined;
    fill(addressNotice, !isFound && wanted.notice);
    if (!isFound && wanted.notice) scrollTo(0, 0);
    show(isFound ? wanted : null);
  }
  addEventListener("hashchange", follow);
  follow();
}

export function showOnlyTensor(section) {
  const loss = (p) => (failedAt(p) ? Infinity : (columns.get("mse")?.values?.[p] ?? 0));
  const worst = positions.reduce((a, b) => (loss(b) > loss(a) ? b : a));
  // The address stays as it is until the reader has chosen something.
  let isChosen = false;
  const onShown = (...shown) => isChosen && writeAddress(...shown);
  function show(wanted) {
    isChosen = true;
    fillWithCharts(section, tensorView(wanted, null, onShown));
    section.scrollIntoView();
  }
  section.addEventListener("click", () => (isChosen = true), { capture: true });
  document.addEventListener("choose", ({ detail: position }) => show({ position }));
  fillWithCharts(section, tensorView({ position: worst }, null, onShown));
  followAddress((wanted) => wanted && show(wanted));
}

/** An open panel is an entry in the browser's history, so Back closes it. */
export function tensorDialog() {
  let pressedOutside = false;
  // Going back takes a moment, and must end before another entry is added.
  let wentBack;
  function onclose() {
    if (dialog.open) return;
    fillWithCharts(dialog);
    if (addressed().position === undefined) return;
    if (!history.state?.opened) return history.replaceState(null, "", location.href.split("#")[0]);
    wentBack = new Promise((done) => addEventListener("hashchange", done, { once: true }));
    history.back();
  }
  // The second click of the double click that opened the panel must not close it.
  let wasClickedShut = false;
  function onSingleClick(event) {
    wasClickedShut = event.detail < 2;
    if (wasClickedShut) dialog.close();
  }
  // Nor may that of a double click that closed it reach whatever lay beneath.
  function swallowSecondClick(event) {
    wasClickedShut &&= event.detail > 1;
    if (!wasClickedShut) return;
    event.preventDefault();
    event.stopPropagation();
  }
  addEventListener("click", swallowSecondClick, { capture: true });
  const dialog = el("dialog", {
    "aria-labelledby": "tensor-title",
    onpointerdown: (event) => (pressedOutside = event.target === dialog),
    onclick: (event) => pressedOutside && event.target === dialog && onSingleClick(event),
    onclose,
  });
  function open(wanted) {
    const close = el("button", { onclick: onSingleClick }, "Close");
    const onShown = (...shown) => dialog.open && writeAddress(...shown);
    fillWithCharts(dialog, tensorView(wanted, close, onShown));
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
    hideTip();
  }
  document.addEventListener("choose", async ({ detail: position }) => {
    await wentBack;
    if (!dialog.open) history.pushState({ opened: true }, "", addressOf(position));
    open({ position });
  });
  document.body.append(dialog);
  followAddress((wanted) => (wanted ? open(wanted) : dialog.close()));
}
