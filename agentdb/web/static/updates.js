// Keep a screen up to date, and say so when that fails.

import { requestsLost, Unreachable } from "./api.js";
import { fill, find, h } from "./dom.js";
import { delay, prepareToReplace, replaceKeepingPlace } from "./place.js";

const POLL_MS = 1000;
const LONGEST_REST_MS = 10_000;
const REST = 3; // times as long as an update took, so that a busy file leaves time for reading

/** A tab that nobody looks at asks nothing. */
export async function nextPoll(ms) {
  await delay(ms);
  if (document.hidden)
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

/** @param {Error | null} error */
export function sayIfBehind(error) {
  const [notice, text] = [
    find("#behind"),
    error ? `This page may be out of date, and keeps trying. ${error.message}` : "",
  ];
  if (notice.textContent !== text) fill(notice, text && h("p.notice", text));
}

/**
 * @typedef {object} LiveScreen
 * @property {() => boolean} isLeft
 * @property {() => Promise<boolean>} isStale the file has changed, or a part of the screen could not be fetched
 * @property {() => Promise<any>} content
 *
 * What is shown stays until a whole new drawing is at hand.
 * @param {Element} body
 * @param {LiveScreen} screen
 */
export async function keepUpToDate(body, { isLeft, isStale, content }) {
  let [shown, rest, isBehind] = [body, POLL_MS, false];
  const redraw = async () => {
    const lost = requestsLost();
    const fresh = h("div.body", await content());
    await prepareToReplace(shown, fresh);
    if (requestsLost() > lost) throw new Unreachable();
    if (!isLeft()) replaceKeepingPlace(shown, fresh);
    shown = fresh;
  };
  for (await nextPoll(rest); !isLeft(); await nextPoll(rest)) {
    const began = Date.now();
    let failure = null;
    try {
      if (isBehind || (await isStale())) await redraw();
    } catch (error) {
      failure = error;
    }
    if (isLeft()) return;
    isBehind = failure !== null;
    sayIfBehind(failure);
    rest = Math.min(Math.max(POLL_MS, REST * (Date.now() - began)), LONGEST_REST_MS);
  }
}
