// Fetch data, and make the addresses of views.

import { find } from "./dom.js";

/** @typedef {Record<string, any>} Query */

/** An integer too large for JavaScript keeps its digits, and `JSON.stringify` writes those. */
function parsedExactly(text) {
  const json = /** @type {any} */ (JSON);
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return json.parse(text, (_, value, context) => (isRounded(value) && context ? json.rawJSON(context.source) : value));
}

export const DATA = parsedExactly(find("#data").textContent);

/** @param {Query} values */
function queryOf(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));
}

/**
 * @param {string} name
 * @param {Query} values
 * @param {AbortSignal} [signal]
 */
export async function api(name, values = {}, signal = undefined) {
  if (DATA.shared) return fromSharedPage(name, values);
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`/api/${name}?${queryOf({ ...values, token })}`, { signal }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Error("The viewer is not answering. Start `agentdb ui` again, and open the address that it prints.");
  });
  if (response.status === 414) throw new Error("That is too long for an address. Use `agentdb sql -`.");
  if (!response.ok) throw new Error(await response.text());
  return parsedExactly(await response.text());
}

function fromSharedPage(name, values) {
  if (name === "run") return DATA.shared.run;
  const prompt = DATA.shared.prompts[`${values.id}:${values.step}`];
  if (!prompt) throw new Error("The text of this prompt has been removed.");
  return { ...prompt, messages: prompt.messages.map((index) => DATA.shared.messages[index]) };
}

/**
 * @param {string} view
 * @param {Query} values
 */
export const href = (view, values = {}) => `#${view}?${queryOf(values)}`;

/**
 * @param {string} view
 * @param {Query} values
 */
export function go(view, values) {
  if (location.hash === href(view, values)) window.dispatchEvent(new Event("hashchange"));
  else location.hash = href(view, values);
}
