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

export class Unreachable extends Error {
  message = "The viewer is not answering. Start `agentdb ui` again, and open the address that it prints.";
}

export class NotHeld extends Error {}

const requests = { underWay: 0, lost: 0 };
export const requestsUnderWay = () => requests.underWay;
export const requestsLost = () => requests.lost;

/**
 * For what is no part of a screen's drawing: no update waits for it, and none follows if it is lost.
 * @param {string} name
 * @param {Query} values
 * @param {AbortSignal} [signal]
 */
export async function apiAside(name, values = {}, signal = undefined) {
  const token = new URLSearchParams(location.search).get("token");
  const lost = (error) => {
    if (error.name === "AbortError") throw error;
    throw new Unreachable();
  };
  const response = await fetch(`/api/${name}?${queryOf({ ...values, token })}`, { signal }).catch(lost);
  if (response.status === 414) throw new Error("That is too long for an address. Use `agentdb sql -`.");
  const text = await response.text().catch(lost);
  if (response.status === 404) throw new NotHeld(text);
  if (!response.ok) throw new Error(text);
  return parsedExactly(text);
}

/**
 * @param {string} name
 * @param {Query} values
 * @param {AbortSignal} [signal]
 */
export async function api(name, values = {}, signal = undefined) {
  if (DATA.shared) return fromSharedPage(name, values);
  requests.underWay += 1;
  try {
    return await apiAside(name, values, signal);
  } catch (error) {
    if (error instanceof Unreachable) requests.lost += 1;
    throw error;
  } finally {
    requests.underWay -= 1;
  }
}

function fromSharedPage(name, values) {
  if (name === "run") return DATA.shared.run;
  const prompt = DATA.shared.prompts[`${values.id}:${values.step}`];
  if (!prompt) throw new Error("The text of this prompt has been removed.");
  return { ...prompt, messages: prompt.messages.map((index) => DATA.shared.messages[index]) };
}

/** The view that the URL's fragment names, and its values. */
export function addressed() {
  const [, view = "", rest = ""] = location.hash.match(/^#?([^?]*)\??(.*)/) ?? [];
  return { view, query: Object.fromEntries(new URLSearchParams(rest)) };
}

const VIEWS_OF_ALL_USERS = ["sql", "chain"];

/**
 * The user that the page is narrowed to goes along, unless `values` has its own `user`, even an empty one.
 * @param {string} view
 * @param {Query} values
 */
export function href(view, values = {}) {
  const isSettled = "user" in values || VIEWS_OF_ALL_USERS.includes(view);
  return `#${view}?${queryOf(isSettled ? values : { ...values, user: addressed().query.user })}`;
}

/**
 * @param {string} view
 * @param {Query} values
 */
export function go(view, values) {
  if (location.hash === href(view, values)) window.dispatchEvent(new Event("hashchange"));
  else location.hash = href(view, values);
}
