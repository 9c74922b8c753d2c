// Build elements. Text only ever enters the page as text nodes.

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {string[]} classes
 * @param {any[]} parts
 */
function build(element, classes, parts) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false || part === "") continue;
    if (part instanceof Node || typeof part !== "object") element.append(part);
    else for (const [name, value] of Object.entries(part)) setAttribute(element, name, value);
  }
  return element;
}

function setAttribute(element, name, value) {
  if (name === "style") Object.assign(element.style, value);
  else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
  else if (value !== false && value !== null && value !== undefined) element.setAttribute(name, value);
}

/**
 * As in h("td.number", { title }, "text", child). A plain object holds attributes, so never pass
 * data from the file as one.
 * @param {string} selector
 */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, parts);
}

/** @param {string} selector */
export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

/** @param {Element} element */
export function fill(element, ...parts) {
  element.replaceChildren(...h("div", parts).childNodes);
}

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
