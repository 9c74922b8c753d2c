// The SQL box.

import { api, apiAside, go } from "./api.js";
import { fill, h } from "./dom.js";
import { count, counted } from "./format.js";
import { action, card, clamped, link, note, problem, save, table, tag } from "./parts.js";

const FIRST_QUERY = "SELECT id, agent, status, cost_usd, task\nFROM runs ORDER BY entry DESC LIMIT 20";
const SECONDS = 120;

function cellOf(value, column) {
  if (value === null) return tag("null");
  if (/^[0-9a-f]{24}$/.test(value)) return link(/run|fork_of/.test(column) ? "run" : "entry", { id: value }, value);
  return /(^|_)entry$|^seq$/.test(column) && /^\d+$/.test(value)
    ? link("entry", { seq: value }, value)
    : clamped(value, 500);
}

function takeAway(query, pageSignal) {
  const said = h("span.note", { role: "status" });
  const fetchAll = async (use, done) => {
    const aborter = new AbortController();
    for (const button of buttons) button.toggleAttribute("disabled", true);
    fill(said, "Fetching every row… ", h("button", { onclick: () => aborter.abort() }, "Cancel"));
    try {
      const { csv, rows } = await apiAside("sql_as_csv", { query }, AbortSignal.any([pageSignal, aborter.signal]));
      await use(csv);
      fill(said, `${done} ${counted(rows, "row")}.`);
    } catch (error) {
      fill(said, error.name === "AbortError" ? "Cancelled." : problem(error));
    }
    for (const button of buttons) button.toggleAttribute("disabled", false);
  };
  const buttons = [
    h("button", { onclick: () => fetchAll((csv) => navigator.clipboard.writeText(csv), "Copied") }, "Copy as CSV"),
    h("button", { onclick: () => fetchAll((csv) => save("query.csv", csv), "Saved") }, "Download CSV"),
  ];
  return [buttons, said];
}

export const sqlScreen = {
  tab: "SQL",
  title: "SQL",
  controls({ query = FIRST_QUERY }, page) {
    const run = () => go("sql", { query: box.value });
    const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
    const box = /** @type {HTMLTextAreaElement} */ (
      h("textarea", { "aria-label": "SQL", rows: 6, spellcheck: "false", onkeydown }, query)
    );
    const onsubmit = (event) => {
      event.preventDefault();
      run();
    };
    const cancel = h("button.while-busy", { type: "button", onclick: page.cancel }, "Cancel");
    const hint = note("It only reads. Ctrl-Enter runs it.");
    return h("form", { onsubmit }, box, h("div.toolbar", h("button", { "aria-label": "Run" }, "Run"), cancel, hint));
  },
  async body({ query = FIRST_QUERY, start = 0 }, page) {
    const { columns, rows, more } = await api("sql", { query, start, seconds: SECONDS }, page.signal);
    const [first, end] = [Number(start), Number(start) + rows.length];
    const shown = columns.map((name, n) => [name, (row) => cellOf(row[n], name), "value"]);
    return [
      h(
        "div.pager",
        note(
          more || first
            ? `Rows ${count(first + 1)} to ${count(end)}${more ? ", and there are more" : ", the last"}.`
            : `${counted(end, "row")}.`,
        ),
        first > 0 && action("First", "sql", { query }),
        more && action("Next", "sql", { query, start: end }),
        takeAway(query, page.signal),
      ),
      card(null, table(shown, rows, "No rows.", "grid")),
    ];
  },
};
