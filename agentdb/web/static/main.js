// Show the view that the URL's fragment names.

const VIEWS = new Map([
  ["runs", [runsView, "Runs"]], ["run", [runView]], ["compare", [compareView]], ["trends", [trendsView, "Trends"]],
  ["decisions", [decisionsView, "Decisions"]], ["knowledge", [knowledgeView, "Graph"]], ["memory", [memoryView, "Memory"]],
  ["sql", [sqlView, "SQL"]], ["chain", [chainView, "Chain"]],
]);

async function show() {
  const fragment = location.hash, [, wanted, rest] = fragment.match(/^#?([^?]*)\??(.*)/);
  const name = DATA.shared ? "run" : VIEWS.has(wanted) ? wanted : "runs";
  const [view, title = "Runs"] = VIEWS.get(name), main = document.querySelector("main");
  const tabs = DATA.shared ? [] : [...VIEWS].filter(([, [, label]]) => label);
  document.querySelector("nav").replaceChildren(...tabs.map(([other, [, label]]) =>
    h("a", { href: href(other), "aria-current": label === title && "page" }, label)));
  main.setAttribute("aria-busy", "true");
  const content = await view(Object.fromEntries(new URLSearchParams(rest))).catch(problem);
  if (fragment !== location.hash) return; // another view was asked for meanwhile
  const focused = document.activeElement.getAttribute("aria-label");
  main.replaceChildren(h("div", { "data-view": name }, content));
  main.setAttribute("aria-busy", "false");
  if (focused) main.querySelector(`[aria-label="${CSS.escape(focused)}"]`)?.focus();
}

document.getElementById("file").append(DATA.file ?? "one run");
window.addEventListener("hashchange", show);
show();
