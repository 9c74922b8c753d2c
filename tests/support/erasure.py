"""What the tests of erasure share."""


def payloads_of(db):
    """By entry."""
    sql = (
        "SELECT seq, kind, coalesce(id, facts ->> 'revises', '#' || seq) AS id, run_id, body "
        "FROM entries JOIN payloads USING (seq)"
    )
    return {row["seq"]: row for row in db.sql(sql)}


def assert_only_listed_changed(db, before, preview):
    """Each payload reads as before, unless the preview named it, its run or its thread."""
    after, listed = payloads_of(db), {item.id for item in preview.items}
    changed = [row for seq, row in before.items() if after.get(seq) != row]
    has_thread = any(item.kind == "thread" for item in preview.items)
    for row in changed:
        assert (
            row["id"] in listed
            or f"#{row['seq']}" in listed
            or row["run_id"] in preview.unreplayable_runs
            or (has_thread and row["kind"] in ("checkpoint", "writes"))
        ), row
    assert len(changed) == preview.erased
