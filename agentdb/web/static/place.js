// Put a new drawing of a screen where the old one is, and keep the reader's place in it.
//
// The new one is first opened as far as the old one, out of sight. So everything that is shown,
// also inside what the reader opened, comes from the file as it is now.

import { requestsUnderWay } from "./api.js";
import { counterparts } from "./counterpart.js";

const LONGEST_WAIT_MS = 5000;

/** @type {WeakMap<Element, Map<string, Element>>} the buttons pressed in each element, by their text */
const pressedIn = new WeakMap();
let isPointerDown = false;
/** @type {any} */
let followedPart = null;

export const delay = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** @returns {any[]} */
const allIn = (root, selector) => [...root.querySelectorAll(selector)];

function notePress(button) {
  const holder = button?.parentElement;
  if (holder) pressedIn.set(holder, (pressedIn.get(holder) ?? new Map()).set(button.textContent, button));
}

/** A button that gave way to what it showed, such as the rest of a text, is pressed in the copy too. */
function pressAgain(holder, copy) {
  for (const [text, pressed] of pressedIn.get(holder) ?? []) {
    if (holder.contains(pressed) || pressedIn.get(copy)?.has(text)) continue;
    const button = allIn(copy, ":scope > button").find((other) => other.textContent === text);
    notePress(button);
    button?.click();
  }
}

/** It goes in the document's order, so a part is opened before what is inside it. */
function openAlike(shown, fresh) {
  const counterpartOf = counterparts(shown, fresh);
  const opened = new Set(allIn(fresh, "details[open]").map((details) => details.dataset.key));
  const mayDiffer = (element) => element.matches("details") && (element.open || opened.has(element.dataset.key));
  for (const element of allIn(shown, "*")) {
    const copy = (mayDiffer(element) || pressedIn.has(element)) && counterpartOf(element);
    if (!copy) continue;
    if (copy.matches("details")) copy.open = element.open;
    if (copy.open) copy.dispatchEvent(new Event("toggle")); // the browser's own would come too late
    pressAgain(element, copy);
  }
}

/**
 * Ends once `fresh` is opened as `shown` is and has what it fetches, and no click or drag is under way.
 * @param {Element} shown
 * @param {Element} fresh
 */
export async function prepareToReplace(shown, fresh) {
  const deadline = Date.now() + LONGEST_WAIT_MS;
  const isLoading = () => requestsUnderWay() > 0 || allIn(fresh, "img").some((image) => !image.complete);
  const mustWait = () => isPointerDown || (isLoading() && Date.now() < deadline);
  openAlike(shown, fresh);
  while (mustWait()) {
    do await delay(20);
    while (mustWait());
    openAlike(shown, fresh); // the reader may have opened more meanwhile
  }
}

function isInView(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && bottom > 0 && top < window.innerHeight;
}

/** What should stay where it is in the window, the best first. At the top, only what is being used. */
function landmarksIn(shown) {
  const selected = getSelection()?.isCollapsed ? null : getSelection()?.anchorNode?.parentElement;
  const used = [selected, document.activeElement].filter((element) => shown.contains(element) && isInView(element));
  const topmost = [];
  for (let within = window.scrollY > 0 && shown; within; within = [...within.children].find(isInView))
    topmost.unshift(within);
  return [...used, ...topmost];
}

// Each of these looks at the old drawing, and returns what to do once the new one is in the page.

function keepTyping(shown, counterpartOf) {
  const fields = allIn(shown, "input, textarea, select").map((field) => [field, counterpartOf(field)]);
  return () => {
    for (const [field, copy] of fields.filter(([, copy]) => copy)) {
      if (field.value !== field.defaultValue) copy.value = field.value;
      if (field.checked !== copy.checked) copy.click(); // as a click, so that what depends on it follows
      if (typeof field.selectionStart === "number")
        copy.setSelectionRange(field.selectionStart, field.selectionEnd, field.selectionDirection);
    }
  };
}

function keepFocus(_shown, counterpartOf) {
  const copy = counterpartOf(document.activeElement);
  return () => copy?.focus({ preventScroll: true });
}

/** Returns a function that gives what stands for the element by then. One is followed at a time. */
export function followed(element) {
  followedPart = element;
  return () => followedPart;
}

function keepSelection(shown, counterpartOf) {
  const selection = getSelection();
  if (!selection || selection.isCollapsed) return () => {};
  const endAt = (node, offset) => {
    const copy = shown.contains(node) ? counterpartOf(node) : node;
    return copy && { node: copy, offset: Math.min(offset, copy.length ?? copy.childNodes.length) };
  };
  const from = endAt(selection.anchorNode, selection.anchorOffset);
  const to = endAt(selection.focusNode, selection.focusOffset);
  return () => from && to && selection.setBaseAndExtent(from.node, from.offset, to.node, to.offset);
}

function keepScrolling(shown, counterpartOf) {
  const boxes = allIn(shown, "*")
    .filter((box) => box.scrollLeft || box.scrollTop)
    .map((box) => [counterpartOf(box), box.scrollLeft, box.scrollTop]);
  const landmark = landmarksIn(shown).find(counterpartOf);
  const [copy, top] = [counterpartOf(landmark), landmark?.getBoundingClientRect().top];
  return () => {
    for (const [box, left, down] of boxes) box?.scrollTo(left, down);
    if (copy) window.scrollBy(0, copy.getBoundingClientRect().top - top);
  };
}

/**
 * @param {Element} shown
 * @param {Element} fresh
 */
export function replaceKeepingPlace(shown, fresh) {
  const counterpartOf = counterparts(shown, fresh);
  const restorers = [keepTyping, keepFocus, keepSelection, keepScrolling].map((keep) => keep(shown, counterpartOf));
  followedPart = counterpartOf(followedPart);
  shown.replaceWith(fresh);
  for (const restore of restorers) restore();
}

/** @param {any} event */
function notePointer(event) {
  isPointerDown = event.type !== "contextmenu" && event.type !== "dragend" && event.buttons === 1;
}

document.addEventListener("click", (/** @type {any} */ event) => notePress(event.target.closest("button")), true);
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel", "contextmenu", "dragend"])
  window.addEventListener(type, notePointer, true);
