// Show the screen that the URL's fragment names.

import { DATA, go, href } from "./api.js";
import { chainScreen, warnIfBroken } from "./chain.js";
import { compareScreen } from "./compare.js";
import { decisionsScreen } from "./decisions.js";
import { fill, find, h } from "./dom.js";
import { entryScreen } from "./entry.js";
import { graphScreen } from "./graph.js";
import { holdingsScreen } from "./holdings.js";
import { documentsScreen, memoryScreen, messagesScreen } from "./memory.js";
import { note, problem } from "./parts.js";
import { runScreen } from "./run.js";
import { runsScreen } from "./runs.js";
import { searchScreen } from "./search.js";
import { sqlScreen } from "./sql.js";
import { trendsScreen } from "./trends.js";

/**
 * @typedef {object} Page what a screen may ask of the page
 * @property {AbortSignal} signal for its requests, which end when it is left
 * @property {() => void} cancel
 * @property {(title: string) => void} entitle
 * @property {(hasChanged: () => Promise<boolean>) => void} updateWhen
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
const POLL_MS = 1000;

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
    !DATA.shared && [
      h(
        "nav",
        TABS.map((name) => h("a", { href: href(name) }, SCREENS[name].tab)),
      ),
      h("form", { role: "search", onsubmit }, box),
    ],
    h("span.file", DATA.file ?? "one run"),
  );
}

/** Each place in the browser's history gets a key, under which its scroll position is kept. */
function keyOfThisVisit() {
  if (!history.state?.key) history.replaceState({ key: `scroll ${Date.now()} ${Math.random()}` }, "");
  return history.state.key;
}

/** Returns a function that opens and focuses again what is open and focused now. */
function rememberPlace() {
  const open = [...document.querySelectorAll("details[open]")].map((details) => details.getAttribute("data-key"));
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
  const [, wanted = "", rest = ""] = location.hash.match(/^#?([^?]*)\??(.*)/) ?? [];
  const name = DATA.shared ? "run" : Object.hasOwn(SCREENS, wanted) ? wanted : "runs";
  const [screen, query, main] = [SCREENS[name], Object.fromEntries(new URLSearchParams(rest)), find("main")];
  const isSameRun = name === "run" && visit.name === `run ${query.id}`;
  const scrolled = window.scrollY;
  visit.aborter.abort();
  const own = { aborter: new AbortController(), key: "", name: `${name} ${query.id}` };
  visit = own;
  const body = h("div.body");
  const isLeft = () => visit !== own;
  /** @type {Page} */
  const page = {
    signal: own.aborter.signal,
    cancel: () => own.aborter.abort(),
    entitle: (title) => {
      document.title = `${title.slice(0, 60)} · ${DATA.file ?? "agentdb"}`;
    },
    updateWhen: async (hasChanged) => {
      do await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      while (!isLeft() && !(await hasChanged().catch(() => true)));
      if (!isLeft()) await load(rememberPlace);
    },
  };
  const failed = (error) =>
    error.name === "AbortError" ? note("Cancelled.") : [problem(error), h("button", { onclick: show }, "Try again")];
  const load = async (remember) => {
    const content = await screen.body(query, page).catch(failed);
    if (isLeft()) return;
    const restore = remember();
    fill(body, content);
    restore();
  };

  const refocus = rememberPlace();
  for (const tab of document.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.textContent === screen.tab ? "page" : null;
  page.entitle(screen.title ?? "agentdb");
  main.ariaBusy = "true";
  fill(
    main,
    h("div", { "data-view": name }, screen.title && h("h1", screen.title), screen.controls?.(query, page), body),
  );
  main.focus({ preventScroll: true });
  refocus();
  if (!DATA.shared) warnIfBroken();
  await load(() => (document.activeElement === main ? refocus : () => {}));
  if (isLeft()) return;
  main.ariaBusy = "false";
  own.key = keyOfThisVisit();
  const saved = sessionStorage.getItem(own.key);
  if (saved === null && find("main mark")) find("main mark").scrollIntoView({ block: "center" });
  else window.scrollTo(0, Number(saved ?? (isSameRun ? scrolled : 0)));
}

history.scrollRestoration = "manual";
window.addEventListener("scroll", () => {
  if (visit.key && visit.key === history.state?.key) sessionStorage.setItem(visit.key, String(window.scrollY));
});
window.addEventListener("hashchange", show);
showHeader();
show();
