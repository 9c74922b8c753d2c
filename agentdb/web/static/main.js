// Show the screen that the URL's fragment names.

import { addressed, DATA, go, href, NotHeld, requestsLost } from "./api.js";
import { chainScreen, watchTheVerdict } from "./chain.js";
import { compareScreen } from "./compare.js";
import { decisionsScreen } from "./decisions.js";
import { fill, find, h } from "./dom.js";
import { entryScreen } from "./entry.js";
import { graphScreen } from "./graph.js";
import { holdingsScreen } from "./holdings.js";
import { documentsScreen, memoryScreen, messagesScreen } from "./memory.js";
import { note, problem } from "./parts.js";
import { waitingScreen } from "./pending.js";
import { runScreen } from "./run.js";
import { runsScreen } from "./runs.js";
import { searchScreen } from "./search.js";
import { sqlScreen } from "./sql.js";
import { trendsScreen } from "./trends.js";
import { keepUpToDate, sayIfBehind } from "./updates.js";

/**
 * @typedef {object} Page what a screen may ask of the page
 * @property {AbortSignal} signal for its requests, which end when it is left
 * @property {() => void} cancel
 * @property {(title: string) => void} entitle
 * @property {(hasChanged: () => Promise<boolean>) => void} updateWhen its body is then drawn again
 *
 * @typedef {object} Screen its controls show at once, and stay whatever becomes of its body
 * @property {string} [tab]
 * @property {string} [title]
 * @property {(query: any, page: Page) => any} [controls]
 * @property {(query: any, page: Page) => Promise<any>} body
 */

/** @type {Record<string, Screen>} */
const SCREENS = {
  runs: runsScreen,
  run: runScreen,
  waiting: waitingScreen,
  compare: compareScreen,
  trends: trendsScreen,
  decisions: decisionsScreen,
  memory: memoryScreen,
  messages: messagesScreen,
  documents: documentsScreen,
  knowledge: graphScreen,
  holdings: holdingsScreen,
  sql: sqlScreen,
  chain: chainScreen,
  search: searchScreen,
  entry: entryScreen,
};
const TABS = [
  "runs",
  "trends",
  "decisions",
  "memory",
  "messages",
  "documents",
  "knowledge",
  "holdings",
  "sql",
  "chain",
];

let visit = { aborter: new AbortController(), key: "", name: "" };

function showHeader() {
  const onsubmit = (event) => {
    event.preventDefault();
    go("search", { matching: event.target.elements[0].value });
    event.target.reset();
  };
  const box = h("input", { type: "search", "aria-label": "Search everything", placeholder: "Search everything" });
  fill(
    find("header"),
    h("button.skip", { onclick: () => find("main").focus() }, "Skip to the content"),
    h("span.brand", "agent", h("b", "db")),
    !DATA.shared && [h("nav"), h("form", { role: "search", onsubmit }, box)],
    h("span.file", DATA.file ?? "one run"),
  );
}

function showTabs(current) {
  const tab = (name) =>
    h("a", { href: href(name), "aria-current": SCREENS[name].tab === current && "page" }, SCREENS[name].tab);
  fill(find("nav"), TABS.map(tab));
}

/** Each place in the browser's history gets a key, under which its scroll position is kept. */
function keyOfThisVisit() {
  if (!history.state?.key) history.replaceState({ key: `scroll ${Date.now()} ${Math.random()}` }, "");
  return history.state.key;
}

/** Returns a function that opens and focuses, on the next screen, what is open and focused on this one. */
function carryOver() {
  const open = [...document.querySelectorAll("details[open][data-key]")].map((details) =>
    details.getAttribute("data-key"),
  );
  const label = document.activeElement?.getAttribute("aria-label");
  const key =
    document.activeElement?.matches("summary") && document.activeElement.parentElement?.getAttribute("data-key");
  const keyed = (wanted) => find(`main [data-key="${CSS.escape(wanted)}"]`);
  return () => {
    for (const wanted of open) keyed(wanted)?.setAttribute("open", "");
    const target = key
      ? keyed(key)?.querySelector("summary")
      : label && find(`main [aria-label="${CSS.escape(label)}"]`);
    if (target) target.focus({ preventScroll: true });
  };
}

async function show() {
  const { view: wanted, query } = addressed();
  const name = DATA.shared ? "run" : Object.hasOwn(SCREENS, wanted) ? wanted : "runs";
  const [screen, main] = [SCREENS[name], find("main")];
  const isSameRun = name === "run" && visit.name === `run ${query.id}`;
  const scrolled = window.scrollY;
  visit.aborter.abort();
  const own = { aborter: new AbortController(), key: "", name: `${name} ${query.id}` };
  visit = own;
  const body = h("div.body");
  const isLeft = () => visit !== own;
  let hasChanged = async () => false;
  let isEdited = false;
  /** @type {Page} */
  const page = {
    signal: own.aborter.signal,
    cancel: () => own.aborter.abort(),
    entitle: (title) => {
      document.title = `${title.slice(0, 60)} · ${DATA.file ?? "agentdb"}`;
    },
    updateWhen: (test) => {
      hasChanged = test;
    },
  };
  const tryAgain = () => {
    const form = main.querySelector("form");
    return isEdited && form ? form.requestSubmit() : show();
  };
  const failed = (error) =>
    error.name === "AbortError"
      ? note("Cancelled.")
      : [problem(error), h("button", { onclick: tryAgain }, "Try again")];
  let [hasLoaded, lost] = [false, 0];
  const content = async () => {
    hasChanged = async () => false;
    lost = requestsLost();
    try {
      const parts = await screen.body(query, page);
      hasLoaded = true;
      return parts;
    } catch (error) {
      if (hasLoaded && !(error instanceof NotHeld)) throw error; // what was loaded stays, unless it was erased
      return failed(error);
    }
  };

  const refocus = carryOver();
  if (!DATA.shared) showTabs(screen.tab);
  sayIfBehind(null);
  page.entitle(screen.title ?? "agentdb");
  main.ariaBusy = "true";
  const oninput = () => {
    isEdited = true;
  };
  const controls = screen.controls?.(query, page);
  fill(main, h("div", { "data-view": name, oninput }, screen.title && h("h1", screen.title), controls, body));
  main.focus({ preventScroll: true });
  refocus();
  const parts = await content();
  if (isLeft()) return;
  fill(body, parts);
  if (document.activeElement === main) refocus();
  main.ariaBusy = "false";
  own.key = keyOfThisVisit();
  const saved = sessionStorage.getItem(own.key);
  if (saved === null && find("main mark")) find("main mark").scrollIntoView({ block: "center" });
  else window.scrollTo(0, Number(saved ?? (isSameRun ? scrolled : 0)));
  const isStale = async () => requestsLost() > lost || hasChanged();
  if (!DATA.shared) keepUpToDate(body, { isLeft, isStale, content });
}

history.scrollRestoration = "manual";
window.addEventListener("scroll", () => {
  if (visit.key && visit.key === history.state?.key) sessionStorage.setItem(visit.key, String(window.scrollY));
});
window.addEventListener("hashchange", show);
showHeader();
show();
if (!DATA.shared) watchTheVerdict();
