// What was remembered, now or at any earlier time; messages; and documents.

import { api, go } from "./api.js";
import { h } from "./dom.js";
import { choiceField, commonFields, filterForm, inUtc, pager, textField } from "./filters.js";
import { clock, count, counted, ZONE } from "./format.js";
import { pastHoldings } from "./holdings.js";
import {
  asText,
  card,
  clamped,
  link,
  markOf,
  named,
  note,
  runLink,
  spaced,
  table,
  tag,
  thingLink,
  userTag,
  when,
} from "./parts.js";

const TIERS = ["long_term", "short_term", "project", "episodic", "pattern", "residual"];
const KEYED_BY_US = ["episodic", "pattern", "residual"];

/** @type {[string, (memory: any) => any, string?][]} */
export const MEMORY_COLUMNS = [
  ["Memory", (m) => thingLink(m.id)],
  [
    "Text",
    (m) =>
      spaced([
        m.key && !KEYED_BY_US.includes(m.tier) && h("b", clamped(m.key, 60)),
        clamped(m.content),
        markOf(m.mark),
      ]),
    "wide",
  ],
  ["Tier", (m) => spaced([tag(m.tier), userTag(m.user)]), "wraps"],
  [
    "Namespace",
    (m) => named(m.namespace, link("memory", { namespace: m.namespace, user: m.user }, m.namespace)),
    "faint wraps",
  ],
  ["Run", (m) => runLink(m.run_id)],
  ["From", (m) => when(m.valid_from), "faint"],
  ["Until", (m) => when(m.valid_to ?? m.expires_at), "faint"],
];

/** @type {[string, (message: any) => any, string?][]} */
export const MESSAGE_COLUMNS = [
  ["Message", (m) => link("entry", { seq: m.entry }, h("code", m.id.slice(0, 8)))],
  ["Text", (m) => spaced([h("b", asText(m.speaker ?? m.role)), clamped(m.content), markOf(m.mark)]), "wide"],
  [
    "Conversation",
    (m) =>
      spaced([
        named(
          m.conversation_id,
          link("messages", { conversation: m.conversation_id, user: m.user }, m.conversation_id),
        ),
        userTag(m.user),
      ]),
    "faint wraps",
  ],
  ["Run", (m) => runLink(m.run_id)],
  ["Said", (m) => when(m.occurred_at), "faint"],
];

/** @type {[string, (document: any) => any, string?][]} */
export const DOCUMENT_COLUMNS = [
  ["Document", (d) => thingLink(d.id)],
  [
    "Source",
    (d) => [
      spaced([link("entry", { seq: d.entry }, d.source), markOf(d.mark)]),
      d.title && h("div.faint", clamped(d.title, 140)),
    ],
    "wide",
  ],
  [
    "Collection",
    (d) =>
      spaced([
        named(d.collection, link("documents", { collection: d.collection, user: d.user }, d.collection)),
        userTag(d.user),
      ]),
    "faint wraps",
  ],
  ["Chunks", (d) => count(d.chunks), "number"],
  ["Indexed", (d) => when(d.recorded_at), "faint"],
];

function timeline(query, { changes, as_of: then }) {
  const value = query.as_of
    ? Math.max(
        changes.findLastIndex((time) => time <= then),
        0,
      )
    : changes.length;
  const onchange = (event) => go("memory", { ...query, before: "", skipped: "", as_of: changes[event.target.value] });
  const slider = h("input", {
    type: "range",
    "aria-label": "Earlier states",
    min: 0,
    max: changes.length,
    value,
    onchange,
  });
  return [
    note(
      `As of ${clock(then)} in ${ZONE}. The slider has the last ${counted(changes.length, "change")}; type a time for any other.`,
      /^[^:]+$/.test(query.as_of ?? "") &&
        then.endsWith("T00:00:00.000Z") &&
        " A date alone means its start in UTC, as for --as-of.",
    ),
    h("div.timeline", when(changes[0]), slider, "now"),
  ];
}

export const memoryScreen = {
  tab: "Memory",
  title: "Memory",
  controls: (query) =>
    filterForm("memory", [
      commonFields(query),
      choiceField("Tier", "tier", query, TIERS),
      textField("Namespace", "namespace", query),
      textField("As of", "as_of", query, "2026-03-01 14:00"),
    ]),
  async body(query, page) {
    const found = await api("memory", { size: 100, ...inUtc(query) }, page.signal);
    return [
      !query.as_of && (await pastHoldings("memory", query, page)),
      card(
        null,
        timeline(query, found),
        table(
          MEMORY_COLUMNS,
          found.memories,
          query.as_of ? "No memory of that time matches." : "No current memory matches.",
        ),
      ),
      pager("memory", query, found, found.memories, ["memory", "memories"]),
    ];
  },
};

const plainList = (view, title, columns, label, name) => ({
  tab: title,
  title,
  controls: (query) => filterForm(view, [commonFields(query), textField(label, name, query)]),
  async body(query, page) {
    const found = await api(view, inUtc(query), page.signal);
    const kind = view.slice(0, -1);
    return [
      await pastHoldings(kind, query, page),
      card(null, table(columns, found[view], `No current ${kind} matches.`)),
      pager(view, query, found, found[view], [kind]),
    ];
  },
});

export const messagesScreen = plainList("messages", "Messages", MESSAGE_COLUMNS, "Conversation", "conversation");
export const documentsScreen = plainList("documents", "Documents", DOCUMENT_COLUMNS, "Collection", "collection");
