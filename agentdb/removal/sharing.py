"""Reduce a copy of the file to what one run needs."""

from agentdb.engine.parts import Parts
from agentdb.index.embedder_pin import PIN_KEY
from agentdb.journal import json_list
from agentdb.journal.removal import remove_payloads
from agentdb.runs.record import family_of

_WITHHELD = """
WITH chosen AS (SELECT value FROM json_each(?)), kept AS (
  SELECT seq FROM entries
  WHERE run_id IN chosen OR facts ->> 'during' IN chosen OR kind = 'signature'
  UNION  -- a conversation's history is held by reference
  SELECT message.value FROM entries JOIN payloads USING (seq),
    json_each(body, iif(kind = 'history', '$.output', '$.output.history')) AS message
  WHERE run_id IN chosen AND kind IN ('recall', 'history')
)
SELECT seq FROM entries JOIN payloads USING (seq)
WHERE seq NOT IN kept AND NOT (kind = 'tombstone' AND ends IN kept)
"""


def withhold_all_but(parts: Parts, run_id: str) -> None:
    """The run, its children and its fork ancestors keep their payloads."""
    journal, store = parts.journal, parts.journal.store
    runs = family_of(journal, run_id)
    for member in runs:
        if ancestor := journal.select("id = ?", member)[0].facts.get("fork_of"):
            runs += [id for id in family_of(journal, ancestor) if id not in runs]
    with store.transaction():
        others = [seq for (seq,) in store.rows(_WITHHELD, (json_list(runs),))]
        remove_payloads(journal, others, "withheld")
        parts.purge_caches()
        store.write("DELETE FROM cache_info WHERE key != ?", (PIN_KEY,))
