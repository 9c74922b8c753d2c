-- The agentdb file format. docs/file-format.md gives its invariants.
-- Everything here must stay readable by the stock sqlite3 shell, version 3.40.

------------------------------------------------------------------------------------------------
-- The journal: the only source of truth.
------------------------------------------------------------------------------------------------

-- One row for each thing that happened. It holds no free text, so it outlives its payload.
CREATE TABLE entries (
  seq         INTEGER PRIMARY KEY,  -- 1, 2, 3, ... without gaps
  kind        TEXT NOT NULL,
  id          TEXT,                 -- globally unique, for things that people refer to
  run_id      TEXT,
  step        INTEGER,              -- ordinal within the run, if this is a step
  ends        INTEGER,              -- the earlier entry that stops being current here
  recorded_at TEXT NOT NULL,        -- UTC; never decreases along the chain
  status      TEXT,
  name        TEXT,                 -- of the agent, tool or model
  facts       TEXT NOT NULL,        -- JSON: tokens, cost, duration, the entries it read
  digest      TEXT,                 -- SHA3-256 of the payload's salt || body
  prev_hash   TEXT,
  hash        TEXT NOT NULL         -- SHA3-256 of json_array() of all the columns above
) STRICT;

CREATE UNIQUE INDEX entries_by_id   ON entries (id) WHERE id IS NOT NULL;
CREATE UNIQUE INDEX entries_by_step ON entries (run_id, step) WHERE run_id IS NOT NULL;
CREATE INDEX entries_by_end  ON entries (ends) WHERE ends IS NOT NULL;
CREATE INDEX entries_by_kind ON entries (kind) WHERE step IS NULL;
CREATE INDEX runs_by_parent  ON entries (facts ->> 'parent_run') WHERE kind = 'run';
CREATE INDEX runs_by_origin  ON entries (facts ->> 'fork_of') WHERE kind = 'run';
CREATE INDEX entries_by_user ON entries (facts ->> 'user', kind)
  WHERE step IS NULL AND facts ->> 'user' IS NOT NULL;
CREATE INDEX marks_by_message ON entries (facts ->> 'message') WHERE kind = 'distilled';
CREATE INDEX messages_by_history ON entries (facts ->> 'history')
  WHERE kind = 'message' AND facts ->> 'history' IS NOT NULL;
CREATE INDEX replies_by_message ON entries (facts ->> 'previous')
  WHERE kind = 'message' AND facts ->> 'previous' IS NOT NULL;
CREATE INDEX copies_by_original ON entries (facts ->> '$.origin.hash')
  WHERE facts ->> '$.origin.hash' IS NOT NULL;
CREATE INDEX failed_tools ON entries (recorded_at) WHERE kind = 'tool' AND status = 'error';
CREATE INDEX estimated_calls ON entries (run_id) WHERE kind = 'model' AND facts ->> 'estimated';
CREATE INDEX links_by_source ON entries (facts ->> 'source') WHERE kind = 'link';
CREATE INDEX links_by_target ON entries (facts ->> 'target') WHERE kind = 'link';

-- The text of an entry. The salt keeps a short, removed value from being guessed by its digest.
CREATE TABLE payloads (
  seq  INTEGER PRIMARY KEY REFERENCES entries,
  salt TEXT NOT NULL,  -- 32 hex digits
  body TEXT NOT NULL   -- JSON
) STRICT;

------------------------------------------------------------------------------------------------
-- Projections: indexed copies of what the journal says. The view `derive_X` defines the table
-- `X`. Appending an entry inserts its rows, and `verify` compares each table with its view.
------------------------------------------------------------------------------------------------

-- An entry belongs to the user whose id is `user` in its facts. Without one it is shared, and its
-- `user_id` in the tables below is ''.
CREATE TABLE user_names (
  entry INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  id    TEXT NOT NULL UNIQUE,
  name  TEXT NOT NULL UNIQUE
) STRICT;

CREATE VIEW derive_user_names AS
SELECT seq AS entry, id, body ->> 'name'
FROM entries JOIN payloads USING (seq) WHERE kind = 'user' AND step IS NULL;

CREATE TABLE document_versions (
  entry        INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  collection   TEXT NOT NULL,
  source       TEXT NOT NULL,  -- a file's path, or the id that the caller gave
  origin       TEXT,           -- the file it was read from, if any
  content_hash TEXT NOT NULL,  -- of text, metadata and chunking; tells what has changed
  metadata     TEXT NOT NULL,
  user_id      TEXT NOT NULL
) STRICT;

CREATE INDEX documents_by_source ON document_versions (user_id, source, collection);
CREATE INDEX documents_by_origin ON document_versions (user_id, origin);

CREATE VIEW derive_document_versions AS
SELECT seq AS entry, body ->> 'collection', body ->> 'source', body ->> 'origin',
       body ->> 'content_hash', body -> 'metadata', coalesce(facts ->> 'user', '')
FROM entries JOIN payloads USING (seq) WHERE kind = 'document';

-- Whatever can be recalled. A message's namespace is its conversation.
CREATE TABLE memory_versions (
  entry       INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  tier        TEXT NOT NULL,  -- a memory's tier, 'message' or 'decision'
  namespace   TEXT NOT NULL,
  key         TEXT,
  fingerprint TEXT,           -- of the text's words; finds duplicates
  expires_at  TEXT,
  position    INTEGER NOT NULL,  -- the entry or, for a revision, the one whose place it takes
  user_id     TEXT NOT NULL
) STRICT;

CREATE INDEX memories_in_order ON memory_versions (user_id, tier, namespace, position);
CREATE INDEX decisions_in_order ON memory_versions (position) WHERE tier = 'decision';
CREATE INDEX memories_by_key ON memory_versions (user_id, tier, namespace, key)
  WHERE key IS NOT NULL;
CREATE INDEX memories_by_text ON memory_versions (fingerprint, user_id)
  WHERE fingerprint IS NOT NULL;
CREATE INDEX memories_by_expiry ON memory_versions (user_id, tier, namespace, expires_at)
  WHERE expires_at IS NOT NULL;

CREATE VIEW derive_memory_versions AS
SELECT seq AS entry, iif(kind = 'memory', name, kind),
       coalesce(body ->> 'namespace', body ->> 'conversation', ''),
       body ->> 'key', body ->> 'fingerprint', facts ->> 'expires_at',
       iif(facts ->> 'revises' IS NULL, seq, ends), coalesce(facts ->> 'user', '')
FROM entries JOIN payloads USING (seq) WHERE kind IN ('memory', 'message', 'decision');

-- One 'graph' entry holds any number of nodes and edges, and ends as a whole.
CREATE TABLE node_versions (
  id    INTEGER PRIMARY KEY,  -- (entry << 20) + ordinal
  entry INTEGER NOT NULL REFERENCES payloads ON DELETE CASCADE,
  node  TEXT NOT NULL,
  type  TEXT NOT NULL,
  label TEXT NOT NULL,
  owner TEXT,                 -- the file that it was read from, if any
  properties TEXT NOT NULL,
  user_id TEXT NOT NULL
) STRICT;

CREATE INDEX nodes_by_entry ON node_versions (entry);
CREATE INDEX nodes_by_name  ON node_versions (user_id, node COLLATE NOCASE);
CREATE INDEX nodes_by_label ON node_versions (user_id, label COLLATE NOCASE);
CREATE INDEX nodes_by_owner ON node_versions (user_id, owner) WHERE owner IS NOT NULL;

-- The owner is read once, in `o`: reading it for each node would be quadratic.
CREATE VIEW derive_node_versions AS
SELECT (seq << 20) + n.key, seq AS entry, n.value ->> 'id', n.value ->> 'type',
       n.value ->> 'label', o.value, n.value -> 'properties', coalesce(facts ->> 'user', '')
FROM entries JOIN payloads USING (seq)
CROSS JOIN json_each(json_array(body ->> 'owner')) AS o
CROSS JOIN json_each(body, '$.nodes') AS n
WHERE kind = 'graph';

CREATE TABLE edge_versions (
  id       INTEGER PRIMARY KEY,
  entry    INTEGER NOT NULL REFERENCES payloads ON DELETE CASCADE,
  source   TEXT NOT NULL,
  relation TEXT NOT NULL,
  target   TEXT NOT NULL,
  path     TEXT,     -- with `line`: where a document states it
  line     INTEGER,
  user_id  TEXT NOT NULL
) STRICT;

CREATE INDEX edges_by_entry  ON edge_versions (entry);
CREATE INDEX edges_by_source ON edge_versions (user_id, source, target);
CREATE INDEX edges_by_target ON edge_versions (user_id, target);

CREATE VIEW derive_edge_versions AS
SELECT (seq << 20) + e.key, seq AS entry, e.value ->> 'source', e.value ->> 'relation',
       e.value ->> 'target', e.value ->> 'path', e.value ->> 'line', coalesce(facts ->> 'user', '')
FROM entries JOIN payloads USING (seq), json_each(body, '$.edges') AS e WHERE kind = 'graph';

-- The bytes of images and PDFs, each once. A payload names them by their digest, which puts them
-- under the chain. They are deleted with the last payload that does.
CREATE TABLE attachment_bytes (
  digest TEXT PRIMARY KEY,  -- SHA3-256 of `data`
  data   BLOB NOT NULL
) STRICT;

CREATE TABLE attachment_uses (
  entry  INTEGER NOT NULL REFERENCES payloads ON DELETE CASCADE,
  digest TEXT NOT NULL REFERENCES attachment_bytes,
  PRIMARY KEY (entry, digest)
) STRICT;

CREATE INDEX uses_by_digest ON attachment_uses (digest);

CREATE VIEW derive_attachment_uses AS
SELECT DISTINCT seq AS entry, a.value ->> 'digest'
FROM entries JOIN payloads USING (seq),
     json_each(body, CASE kind WHEN 'tool' THEN '$.output' WHEN 'model' THEN '$.exchange'
                               ELSE '$' END || '.attachments') AS a
WHERE kind IN ('run', 'tool', 'message', 'model') AND a.value ->> 'digest' IS NOT NULL;

-- LangGraph's checkpoints, and the writes that follow each.
CREATE TABLE thread_entries (
  entry         INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  user_id       TEXT NOT NULL,
  thread        TEXT NOT NULL,
  namespace     TEXT NOT NULL,
  checkpoint    TEXT NOT NULL,
  is_checkpoint INTEGER NOT NULL
) STRICT;

CREATE INDEX entries_by_thread ON thread_entries (user_id, thread, namespace, checkpoint);

CREATE VIEW derive_thread_entries AS
SELECT seq AS entry, coalesce(facts ->> 'user', ''), body ->> 'thread', body ->> 'namespace',
       body ->> 'checkpoint', kind = 'checkpoint'
FROM entries JOIN payloads USING (seq) WHERE kind IN ('checkpoint', 'writes');

-- The entries that were shown an earlier one, rest on it, or wrote it. Erasure follows these.
CREATE TABLE entry_links (
  target INTEGER NOT NULL,
  entry     INTEGER NOT NULL,
  PRIMARY KEY (target, entry)
) STRICT, WITHOUT ROWID;

CREATE VIEW derive_entry_links AS
SELECT DISTINCT n.atom, seq AS entry
FROM entries, json_tree(json_array(facts -> 'reads', facts -> 'hints', facts -> 'wrote')) AS n
WHERE n.type = 'integer' AND kind != 'provenance';

-- Keyed fingerprints of what was erased: of its names, and of the sources that must stay out.
CREATE TABLE erasure_marks (
  entry INTEGER NOT NULL REFERENCES payloads ON DELETE CASCADE,
  place INTEGER NOT NULL,
  mark  TEXT NOT NULL,
  PRIMARY KEY (entry, place)
) STRICT, WITHOUT ROWID;

CREATE INDEX erasures_by_mark ON erasure_marks (mark);

CREATE VIEW derive_erasure_marks AS
SELECT seq AS entry, m.key, m.value
FROM entries JOIN payloads USING (seq), json_each(body, '$.marks') AS m WHERE kind = 'erasure';

-- One narrow row for each run that has ended, so that sums over many runs stay quick.
CREATE TABLE run_totals (
  entry         INTEGER PRIMARY KEY REFERENCES entries,
  agent         TEXT NOT NULL,
  ended_at      TEXT NOT NULL,
  failed        INTEGER NOT NULL,
  duration_ms   INTEGER NOT NULL,  -- of its steps; time spent paused is not counted
  tokens        INTEGER NOT NULL,
  cost_usd      REAL,
  baseline      REAL               -- the quality of the agent's baseline at that time
) STRICT;

CREATE INDEX totals_by_agent ON run_totals
  (agent, ended_at, failed, duration_ms, tokens, cost_usd, baseline);

CREATE INDEX failed_runs ON run_totals (entry) WHERE failed;

CREATE VIEW derive_run_totals AS
SELECT seq AS entry, name, coalesce(facts ->> '$.origin.at', recorded_at),
       status = 'failed', facts ->> 'duration_ms',
       facts ->> 'tokens', CAST(facts ->> 'cost_usd' AS REAL), CAST(facts ->> 'baseline' AS REAL)
FROM entries WHERE kind = 'outcome' AND step IS NULL;

-- The runs that have not ended, so that what waits or has crashed is found among many.
CREATE TABLE open_runs (
  entry INTEGER PRIMARY KEY REFERENCES entries
) STRICT;

CREATE VIEW derive_open_runs AS
SELECT seq AS entry FROM entries AS run
WHERE kind = 'run' AND step IS NULL AND id IS NOT NULL AND NOT EXISTS (
  SELECT 1 FROM entries WHERE run_id = run.id AND step IS NULL AND +kind IN ('outcome', 'cancel'));

------------------------------------------------------------------------------------------------
-- Caches: outside the chain, and rebuilt by `agentdb reindex`. An item is a searchable piece of
-- an entry, numbered (entry << 20) + its ordinal.
------------------------------------------------------------------------------------------------

-- Both have FTS5's option `secure-delete`, so only SQLite 3.42 or later can read them.
CREATE VIRTUAL TABLE document_terms USING fts5 (
  terms, content = '', tokenize = 'porter unicode61 remove_diacritics 2'
);

CREATE VIRTUAL TABLE memory_terms USING fts5 (
  terms, content = '', tokenize = 'porter unicode61 remove_diacritics 2'
);

-- The order in which short-term memories were last used.
CREATE TABLE memory_use (
  entry INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  turn  INTEGER NOT NULL UNIQUE
) STRICT;

CREATE TABLE vectors (
  id        INTEGER PRIMARY KEY,  -- (space << 40) + a serial number
  item      INTEGER NOT NULL,
  embedding BLOB NOT NULL         -- float32, of unit length
) STRICT;

CREATE INDEX vectors_by_item ON vectors (item);

-- 8-bit copies of the vectors with id >> 12 = block, so that a new process loads them at once.
CREATE TABLE vector_blocks (
  block   INTEGER PRIMARY KEY,
  version INTEGER NOT NULL,  -- random; changes whenever one of the block's vectors does
  labels  BLOB,              -- NULL, like codes, while the block is still being written to
  codes   BLOB
) STRICT;

-- In a large index, one bit for each dimension of a block's vectors, for a first, coarser scan.
CREATE TABLE vector_signs (
  block      INTEGER PRIMARY KEY REFERENCES vector_blocks ON DELETE CASCADE,
  centre     BLOB NOT NULL,     -- the mean of the index's vectors,
  centred_at INTEGER NOT NULL,  -- when it had this many blocks
  signs      BLOB NOT NULL
) STRICT;

-- Entries that still wait for their vectors.
CREATE TABLE unembedded (
  entry INTEGER PRIMARY KEY REFERENCES payloads ON DELETE CASCADE,
  space INTEGER NOT NULL
) STRICT;

-- Small facts about the caches, such as which embedder made the vectors, and circuit breakers.
CREATE TABLE cache_info (
  id    INTEGER PRIMARY KEY,
  key   TEXT NOT NULL UNIQUE,
  value TEXT NOT NULL
) STRICT;

------------------------------------------------------------------------------------------------
-- Public views. Each shows an entry from another file with the time at which it was written there.
------------------------------------------------------------------------------------------------

-- One row for each model call, with all its attempts. `step` is NULL for a call that was paid
-- for but abandoned, at a budget ceiling or an interrupt.
CREATE VIEW model_calls AS
SELECT seq AS entry, run_id, step, status,
       facts ->> 'provider'           AS provider,
       name                           AS model,
       facts ->> 'input_tokens'       AS input_tokens,
       facts ->> 'output_tokens'      AS output_tokens,
       facts ->> 'cached_tokens'      AS cached_tokens,
       facts ->> 'reasoning_tokens'   AS reasoning_tokens,
       facts ->> 'cost_usd'           AS cost_usd,
       facts ->> 'estimated'          AS estimated,
       json_array_length(facts, '$.attempts') AS attempts,
       facts ->> 'duration_ms'        AS duration_ms,
       body ->> '$.output.reply.message.text' AS reply,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at,
       facts ->> 'lane'               AS lane  -- which of a program's agents made the call
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'model' AND +run_id IS NOT NULL;

CREATE VIEW model_attempts AS
SELECT seq AS entry, run_id, step,
       a.key + 1                  AS attempt,
       a.value ->> 'provider'     AS provider,
       a.value ->> 'model'        AS model,
       a.value ->> 'status'       AS status,  -- 'ok', 'skipped' or the class of the error
       a.value ->> '$.usage.input_tokens'  AS input_tokens,
       a.value ->> '$.usage.output_tokens' AS output_tokens,
       a.value ->> 'cost_usd'     AS cost_usd,
       a.value ->> 'estimated'    AS estimated,
       body ->> ('$.output.errors[' || a.key || ']') AS error,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at
FROM entries LEFT JOIN payloads USING (seq), json_each(facts, '$.attempts') AS a
WHERE kind = 'model' AND +run_id IS NOT NULL;

CREATE VIEW tool_calls AS
SELECT seq AS entry, run_id, step,
       coalesce(name, body ->> '$.input.tool') AS tool,
       status,  -- ok, error, denied, skipped or replaced
       coalesce(body -> '$.output.arguments', body -> '$.input.arguments') AS arguments,
       body ->> '$.output.text'    AS result,
       facts ->> 'granted_by'      AS granted_by,
       facts ->> 'duration_ms'     AS duration_ms,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at,
       facts ->> 'lane'            AS lane
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'tool' AND +run_id IS NOT NULL;

-- One row for each change to a file. A text is NULL where the file was missing or too large.
CREATE VIEW file_changes AS
SELECT seq AS entry, run_id, body ->> 'path' AS path,
       status,  -- created, edited or deleted
       body ->> '$.before.text' AS before, body ->> '$.after.text' AS after,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'change' AND step IS NULL;

-- Those who have not been erased. `id` is what their entries' facts have as `user`.
CREATE VIEW users AS
SELECT u.name, u.id, recorded_at, entry FROM user_names AS u JOIN entries ON seq = entry;

-- Each decision on a single tool call.
CREATE VIEW approvals AS
SELECT run_id, body ->> 'call_id' AS call_id, facts ->> 'step' AS step, name AS tool,
       facts ->> 'approved' AS approved, body ->> 'by' AS decided_by, body ->> 'reason' AS reason,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry,
       body -> 'arguments' AS arguments  -- if the approver changed them
FROM entries LEFT JOIN payloads USING (seq)
WHERE kind = 'verdict' AND step IS NULL AND status != 'answered';

-- Every call that waits. `run_id` is the run to resume, also for a call of one of its children.
CREATE VIEW pending_calls AS
SELECT c.value ->> 'id' AS id, r.id AS run_id,
       (SELECT name FROM user_names WHERE id = p.facts ->> 'user') AS user,
       r.name AS agent, c.value ->> 'tool' AS tool, c.value -> 'arguments' AS arguments,
       coalesce(c.value ->> 'waits_for', 'approval') AS waits_for,  -- or result or unknown_outcome
       c.value ->> 'reason' AS reason,
       coalesce(nullif(c.value ->> 'since', ''), p.facts ->> '$.origin.at', p.recorded_at) AS since,
       coalesce(nullif(c.value ->> 'call_id', ''), c.value ->> 'id') AS call_id,
       c.value ->> 'step' AS step, p.seq AS entry, c.key AS position
FROM entries AS r CROSS JOIN entries AS p ON p.run_id = r.id
CROSS JOIN payloads AS listing ON listing.seq = p.seq
CROSS JOIN json_each(listing.body, '$.pending') AS c
WHERE r.seq IN (SELECT entry FROM open_runs) AND +p.kind = 'pause' AND p.step IS NULL
  AND NOT EXISTS (
    SELECT 1 FROM entries AS later WHERE later.run_id = p.run_id AND later.step IS NULL
      AND +later.seq > p.seq AND (+later.kind IN ('outcome', 'cancel', 'cut')
        OR (+later.kind = 'pause'
            AND (SELECT body -> 'pending' FROM payloads WHERE seq = later.seq) IS NOT NULL)))
  AND coalesce(r.facts ->> 'parent_run', r.facts ->> 'program') IS NULL
  AND NOT EXISTS (
    SELECT 1 FROM entries WHERE run_id = c.value ->> 'run_id' AND step = c.value ->> 'step')
  AND NOT EXISTS (
    SELECT 1 FROM entries WHERE run_id = c.value ->> 'run_id' AND step IS NULL AND +seq > p.seq
      AND facts ->> 'step' = c.value ->> 'step'
      AND (+kind = 'intent' OR (+kind = 'verdict' AND status != 'approved')));

-- What came with a task, a tool's result or a message. `digest` joins to `attachment_bytes`.
CREATE VIEW attachments AS
SELECT run_id, step, kind,
       a.value ->> 'name'       AS name,
       a.value ->> 'media_type' AS media_type,
       a.value ->> 'size'       AS size,
       a.value ->> 'digest'     AS digest,
       a.value ->> 'text'       AS text,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry
FROM entries JOIN payloads USING (seq),
     json_each(body, CASE kind WHEN 'tool' THEN '$.output' WHEN 'model' THEN '$.exchange'
                               ELSE '$' END || '.attachments') AS a
WHERE kind IN ('run', 'tool', 'message', 'model');

-- The score that each run has now: its latest, from `feedback` or from an eval.
CREATE VIEW scores AS
SELECT run_id, facts ->> 'score' AS score, name AS source, body ->> 'comment' AS comment,
       facts ->> 'outcome' AS outcome_entry,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry
FROM entries AS s LEFT JOIN payloads USING (seq)
WHERE kind = 'score' AND step IS NULL AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = s.seq);

CREATE VIEW baselines AS
SELECT name AS agent, body ->> 'suite' AS suite, body -> 'metrics' AS metrics,
       facts ->> 'quality' AS quality, recorded_at, seq AS entry
FROM entries AS b JOIN payloads USING (seq)
WHERE kind = 'baseline' AND step IS NULL AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = b.seq);

CREATE VIEW alerts AS
SELECT run_id, name AS agent,
       status               AS kind,  -- cost, quality or burst
       facts ->> 'value'    AS value,
       facts ->> 'expected' AS expected,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry
FROM entries WHERE entries.kind = 'alert' AND step IS NULL;

-- Tokens and cost are the run's own, so that they can be summed; a child run has its own row.
CREATE VIEW runs AS
SELECT r.id, r.name AS agent,
       coalesce(p.body, rest_of_task.body) ->> 'task' AS task,
       coalesce(last.status, 'running') AS status,
       coalesce(o.body, rest_of_end.body) ->> 'answer' AS answer,
       coalesce(o.body, rest_of_end.body) ->> 'error'  AS error,
       r.facts ->> 'mode'  AS mode,
       (SELECT provider FROM model_calls WHERE run_id = r.id ORDER BY entry DESC) AS provider,
       (SELECT model FROM model_calls WHERE run_id = r.id ORDER BY entry DESC)    AS model,
       (SELECT coalesce(sum(input_tokens), 0) FROM model_calls WHERE run_id = r.id)
         AS input_tokens,
       (SELECT coalesce(sum(output_tokens), 0) FROM model_calls WHERE run_id = r.id)
         AS output_tokens,
       (SELECT iif(count(cost_usd) = count(*), total(cost_usd), NULL)
        FROM model_calls WHERE run_id = r.id) AS cost_usd,
       coalesce(r.facts ->> '$.origin.at', r.recorded_at) AS started_at,
       iif(last.kind IN ('outcome', 'cancel'),
           coalesce(last.facts ->> '$.origin.at', last.recorded_at), NULL) AS ended_at,
       last.facts ->> 'duration_ms' AS duration_ms,
       coalesce(score.facts ->> 'score', last.facts ->> 'baseline') AS quality,
       coalesce(score.name, iif(last.facts ->> 'baseline' IS NULL, NULL, 'baseline'))
         AS quality_source,
       coalesce(p.body ->> 'correlation_id', r.id) AS correlation_id,
       r.facts ->> 'trial'       AS trial,  -- 1 for the runs of an eval
       r.facts ->> 'parent_run'  AS parent_run,
       r.facts ->> 'parent_step' AS parent_step,
       r.facts ->> 'fork_of'     AS fork_of,
       r.facts ->> 'fork_at'     AS fork_at,
       r.seq AS entry,
       (SELECT name FROM user_names WHERE id = r.facts ->> 'user') AS user,
       r.facts ->> '$.origin.file' AS origin
FROM entries AS r
LEFT JOIN payloads AS p ON p.seq = r.seq
LEFT JOIN entries AS last ON last.seq = (
  SELECT max(+seq) FROM entries
  WHERE run_id = r.id AND step IS NULL AND +kind IN ('pause', 'resume', 'outcome', 'cancel', 'cut'))
LEFT JOIN entries AS score ON score.seq = (
  SELECT max(+seq) FROM entries WHERE run_id = r.id AND step IS NULL AND +kind = 'score')
LEFT JOIN payloads AS o ON o.seq = last.seq AND last.kind = 'outcome'
LEFT JOIN payloads AS rest_of_task ON rest_of_task.seq = iif(p.seq IS NULL, (
  SELECT max(+seq) FROM entries
  WHERE run_id = r.id AND step IS NULL AND +kind = 'remainder' AND name = 'run'), NULL)
LEFT JOIN payloads AS rest_of_end ON rest_of_end.seq = iif(o.seq IS NULL, (
  SELECT max(+seq) FROM entries
  WHERE run_id = r.id AND step IS NULL AND +kind = 'remainder' AND name = 'outcome'), NULL)
WHERE r.kind = 'run' AND r.step IS NULL;

-- Every event of every run, as a tree: a tool call hangs under the model call that asked for
-- it, and a child run under the step that began it.
CREATE VIEW traces AS
SELECT seq AS entry,
       CASE WHEN kind = 'run' THEN id
            ELSE run_id || coalesce(':' || step, '#' || seq) END AS id,
       CASE WHEN kind = 'run' THEN (facts ->> 'parent_run') || ':' || (facts ->> 'parent_step')
            ELSE run_id || coalesce(':' || (facts ->> 'asked_by'), '') END AS parent_id,
       run_id, step, kind, name, status,
       facts ->> 'stage'         AS stage,
       facts ->> 'duration_ms'   AS duration_ms,
       facts ->> 'input_tokens'  AS input_tokens,
       facts ->> 'output_tokens' AS output_tokens,
       facts ->> 'cost_usd'      AS cost_usd,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at
FROM entries WHERE +run_id IS NOT NULL;

CREATE VIEW session_checkpoints AS
SELECT seq AS entry, run_id, step, facts ->> 'stage' AS stage, kind, name, status,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at
FROM entries WHERE facts ->> 'stage' IS NOT NULL;

CREATE VIEW research_sessions AS
SELECT id, id AS run_id, agent, task, mode, status,
       (SELECT stage FROM session_checkpoints WHERE run_id = runs.id ORDER BY entry DESC) AS stage,
       (SELECT count(*) FROM session_checkpoints WHERE run_id = runs.id) AS checkpoints,
       started_at, ended_at, entry
FROM runs;

-- `run_id` is set on the one decision that ends a run; `during_run` on others made in a run.
CREATE VIEW decisions AS
SELECT id, run_id, name AS agent,
       body ->> 'task'        AS task,
       body ->> 'decision'    AS decision,
       body ->> 'rationale'   AS rationale,
       body -> 'alternatives' AS alternatives,
       coalesce(status, body ->> 'outcome') AS outcome,
       body -> 'tags'         AS tags,
       facts ->> 'confidence' AS confidence,
       facts ->> 'during'     AS during_run,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, d.seq AS entry,
       (SELECT name FROM user_names WHERE id = d.facts ->> 'user') AS user
FROM entries AS d
LEFT JOIN payloads AS p ON p.seq = coalesce(  -- after an erasure, a revision holds the text
  (SELECT max(seq) FROM entries WHERE ends = d.seq AND +kind = 'decision'), d.seq)
WHERE kind = 'decision' AND step IS NULL AND id IS NOT NULL;

CREATE VIEW provenance AS
SELECT id, run_id, name AS agent, status,
       facts ->> 'decision_id' AS decision_id,
       body -> 'sources'       AS sources,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, prev_hash, hash, seq AS entry
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'provenance' AND step IS NULL;

CREATE VIEW findings AS
SELECT run_id,
       body ->> 'title'      AS title,
       body ->> 'summary'    AS summary,
       body -> 'claims'      AS claims,
       body ->> 'confidence' AS confidence,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'finding' AND step IS NULL;

-- Which earlier entries each step read.
CREATE VIEW reads AS
SELECT seq AS entry, run_id, step, r.value AS read_entry
FROM entries, json_each(facts, '$.reads') AS r;

-- The documents that search sees now. Earlier versions stay in `document_versions`.
CREATE VIEW documents AS
SELECT coalesce(e.id, e.facts ->> 'revises') AS id, d.source, d.collection,
       body ->> 'title' AS title,
       body ->> 'text'  AS text,
       d.metadata,
       e.facts ->> 'chunks' AS chunks,
       coalesce(e.facts ->> '$.origin.at', e.recorded_at) AS recorded_at, d.entry,
       (SELECT name FROM user_names WHERE id = d.user_id) AS user
FROM document_versions AS d
JOIN entries AS e ON e.seq = d.entry
JOIN payloads AS p ON p.seq = d.entry
WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = d.entry);

-- What search matches on: offsets into a current document. `item` joins to `vectors`.
-- substr() reads a text from its start, so cutting each chunk from the whole would be quadratic.
-- Instead, a document is cut into ever smaller parts, and each chunk from the smallest.
CREATE VIEW chunks AS
SELECT (d.entry << 20) + c.key AS item, d.entry, d.source, d.collection,
       c.key + 0 AS chunk_index, c.value AS content
FROM document_versions AS d
JOIN payloads AS p ON p.seq = d.entry, json_each((
  -- A part lists up to `size` chunks, from number `first` on. Its text begins at offset `origin`.
  WITH RECURSIVE parts (first, size, spans, origin, text) AS (
    SELECT 0, json_array_length(body, '$.chunks'), body -> 'chunks', 0, body ->> 'text'
    UNION ALL
    SELECT first + (value ->> 'first'), (size + 7) / 8, value -> 'spans', value ->> 'start',
           substr(text, (value ->> 'start') - origin + 1, (value ->> 'end') - (value ->> 'start'))
    FROM parts, json_each((
      SELECT json_group_array(json(eighth)) FROM (
        SELECT json_object('first', min(key), 'spans', json_group_array(json(value)),
                           'start', min(value ->> 0), 'end', max(value ->> 1)) AS eighth
        FROM (SELECT key, value, key / ((size + 7) / 8) AS n FROM json_each(spans)) GROUP BY n)))
    WHERE size > 32)
  SELECT json_group_object(CAST(first + key AS TEXT),
           substr(text, (value ->> 0) - origin + 1, (value ->> 1) - (value ->> 0)))
  FROM parts, json_each(spans) WHERE size <= 32)) AS c
WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = d.entry);

-- Every version of every memory, with the time in which it was the current one.
CREATE VIEW memory_history AS
SELECT coalesce(e.id, e.facts ->> 'revises') AS id, m.tier, m.namespace, m.key,
       body ->> 'text'     AS content,
       body ->> 'source'   AS source,
       body -> 'metadata'  AS metadata,
       e.run_id,
       coalesce(e.facts ->> '$.origin.at', e.recorded_at) AS valid_from,
       (SELECT min(coalesce(facts ->> '$.origin.at', recorded_at)) FROM entries WHERE ends = m.entry)
         AS valid_to,
       m.expires_at, m.entry,
       (SELECT name FROM user_names WHERE id = m.user_id) AS user
FROM memory_versions AS m
JOIN entries AS e ON e.seq = m.entry
JOIN payloads AS p ON p.seq = m.entry
WHERE e.kind = 'memory';

CREATE VIEW memories AS
SELECT * FROM memory_history
WHERE valid_to IS NULL AND coalesce(expires_at > strftime('%Y-%m-%dT%H:%M:%fZ', 'now'), 1);

CREATE VIEW messages AS
SELECT coalesce(e.id, e.facts ->> 'revises') AS id, m.namespace AS conversation_id, m.position,
       body ->> 'role'    AS role,
       body ->> 'speaker' AS speaker,
       body ->> 'content' AS content,
       body -> 'metadata' AS metadata,
       e.run_id,
       coalesce(e.facts ->> 'occurred_at', e.facts ->> '$.origin.at', e.recorded_at) AS occurred_at,
       coalesce(e.facts ->> '$.origin.at', e.recorded_at) AS recorded_at, m.entry,
       (SELECT name FROM user_names WHERE id = m.user_id) AS user
FROM memory_versions AS m
JOIN entries AS e ON e.seq = m.entry
JOIN payloads AS p ON p.seq = m.entry
WHERE m.tier = 'message' AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry);

CREATE VIEW thread_checkpoints AS
SELECT thread AS thread_id, namespace, checkpoint AS checkpoint_id, body ->> 'parent' AS parent_id,
       body -> 'metadata' AS metadata, body ->> 'time' AS created_at, entry,
       (SELECT name FROM user_names WHERE id = user_id) AS user
FROM thread_entries JOIN payloads ON seq = entry WHERE is_checkpoint;

-- What changed at a checkpoint. With `keeps`, a list kept that many items, and `data` follows.
CREATE VIEW thread_values AS
SELECT thread AS thread_id, namespace, checkpoint AS checkpoint_id,
       v.value ->> 'channel' AS channel, v.value -> 'value' AS data, v.value ->> 'keeps' AS keeps,
       entry
FROM thread_entries JOIN payloads ON seq = entry, json_each(body, '$.values') AS v
WHERE v.value ->> 'at' IS NULL OR v.value ->> 'keeps' IS NOT NULL;

CREATE VIEW thread_writes AS
SELECT thread AS thread_id, namespace, checkpoint AS checkpoint_id, body ->> 'task' AS task_id,
       w.value ->> 'channel' AS channel, w.value -> 'value' AS data, entry
FROM thread_entries JOIN payloads ON seq = entry, json_each(body, '$.writes') AS w;

CREATE VIEW retractions AS
SELECT coalesce(t.id, t.facts ->> 'revises') AS id, t.kind,
       body ->> 'by' AS retracted_by, body ->> 'reason' AS reason,
       coalesce(e.facts ->> '$.origin.at', e.recorded_at) AS recorded_at,
       t.seq AS retracted_entry, e.seq AS entry
FROM entries AS e JOIN entries AS t ON t.seq = e.ends LEFT JOIN payloads AS p ON p.seq = e.seq
WHERE e.kind = 'tombstone' AND e.step IS NULL;

-- Payloads that were removed on purpose, in ranges of entries: erased or pruned. A snapshot of
-- format 1 or 2 may also have withheld some.
CREATE VIEW removals AS
SELECT seq AS entry, status AS how, r.value ->> 0 AS first_entry, r.value ->> 1 AS last_entry,
       recorded_at
FROM entries, json_each(facts, '$.ranges') AS r WHERE kind = 'removal' AND step IS NULL;

-- From formats 1 and 2: for each run that a cluster made, the file that holds it, and its head.
CREATE VIEW shards AS
SELECT facts ->> 'file' AS shard_id, body ->> 'name' AS name, facts ->> 'head' AS head,
       facts ->> 'run' AS run_id, status, facts ->> 'cost_usd' AS cost_usd,
       recorded_at, seq AS entry
FROM entries LEFT JOIN payloads USING (seq) WHERE kind = 'shard' AND step IS NULL;

-- The files that entries were shared or merged from, each with its head at the time.
CREATE VIEW bases AS
SELECT facts ->> 'file' AS base_id, facts ->> 'head' AS head, seq AS entry
FROM entries WHERE kind = 'base' AND step IS NULL;

CREATE VIEW decision_edges AS
SELECT facts ->> 'source' AS source_id, name AS relation, facts ->> 'target' AS target_id,
       coalesce(facts ->> '$.origin.at', recorded_at) AS recorded_at, seq AS entry
FROM entries WHERE kind = 'link';

-- A node of type 'mention' is only named by an edge. Any real description of it wins.
CREATE VIEW graph_nodes AS
SELECT node AS id, type, label, properties, entry,
       (SELECT name FROM user_names WHERE id = user_id) AS user
FROM (
  SELECT *, max(((type != 'mention') << 60) + id) FROM node_versions AS n
  WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = n.entry)
  GROUP BY user_id, node);

CREATE VIEW graph_edges AS
SELECT source, relation, target, path, line, max(entry) AS entry,
       (SELECT name FROM user_names WHERE id = e.user_id) AS user
FROM edge_versions AS e
WHERE NOT EXISTS (SELECT 1 FROM entries WHERE ends = e.entry)
GROUP BY user_id, source, relation, target;
