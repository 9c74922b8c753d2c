// The SQL box.

import { api, go } from "./api.js";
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

function takeAway(query, signal) {
  const said = h("span.note", { role: "status" });
  const button = (text, use, done) => {
    const onclick = async () => {
      fill(said, "Fetching every row…");
      try {
        const { csv, rows } = await api("sql_as_csv", { query }, signal);
        await use(csv);
        fill(said, `${done} ${counted(rows, "row")}.`);
      } catch (error) {
        fill(said, problem(error));
      }
    };
    return h("button", { onclick }, text);
  };
  return [
    button("Copy as CSV", (csv) => navigator.clipboard.writeText(csv), "Copied"),
    button("Download CSV", (csv) => save("query.csv", csv), "Saved"),
    said,
  ];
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
    const cancel = h("button.while-busy", { onclick: page.cancel }, "Cancel");
    return [
      box,
      h(
        "div.toolbar",
        h("button", { onclick: run, "aria-label": "Run" }, "Run"),
        cancel,
        note("It only reads. Ctrl-Enter runs it."),
      ),
    ];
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
