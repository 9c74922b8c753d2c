import shutil
from itertools import pairwise

import pytest
from support import HANDBOOK, cli, cli_json, configure, write

from agentdb.errors import NotFoundError


def triples(graph):
    return [(edge.source, edge.relation, edge.target) for edge in graph.edges]


@pytest.fixture
def handbook(open_db):
    shutil.copytree(HANDBOOK, "docs")
    db = open_db()
    db.index("docs")
    return db


def test_indexing_adds_links_that_point_the_right_way(handbook):
    assert set(triples(handbook.graph.whole())) == {
        ("ADR-002", "supersedes", "ADR-001"),
        ("ADR-003", "references", "ADR-002"),
        ("docs/backups.md", "references", "docs/deploys.md"),
    }
    write("docs/backups.md", "No link now.")
    handbook.index("docs")
    assert handbook.graph.neighbours("docs/deploys.md").edges == []


def test_public_adrs(data, open_db):
    db = open_db(models=True)
    db.index(data / "agenthood" / "adr")
    superseding = {edge for edge in triples(db.graph.whole()) if edge[1] == "supersedes"}
    assert superseding == {("ADR-008", "supersedes", f"ADR-00{n}") for n in (6, 7)}
    answer = db.run("What connects ADR-010 and ADR-006?").answer
    assert "ADR-010" in answer and "supersedes ADR-006" in answer and "[graph/path:2]" in answer


def test_each_query_gets_a_strategy_and_tells_it(handbook):
    handbook.remember("All green", key="build status", ttl="5m")
    (path,) = handbook.search("What connects ADR-003 and ADR-001?")
    assert (path.strategy, path.graph_hops, path.vector_matches) == ("graph", 2, 0)
    assert path.metadata["nodes"] == ["ADR-003", "ADR-002", "ADR-001"]
    assert path.source_paths[0] == "docs/decisions/0003-retry-policy.md"
    for query, strategy in (
        ("Build status?", "short_term"),
        ("What supersedes ADR-001?", "hybrid"),
        ("What connects jobs and happiness?", "vector"),
        ("how long are backups kept", "vector"),
    ):
        assert handbook.search(query)[0].strategy == strategy


def test_a_hit_can_carry_its_node(handbook):
    node = handbook.search("billing jobs", neighbours=True)[0].node
    assert (node["id"], {n["id"] for n in node["neighbours"]}) == (
        "ADR-002",
        {"ADR-001", "ADR-003"},
    )


def test_walking_both_ways_and_back_in_time(open_db, clock):
    graph = open_db(clock=clock).graph
    graph.add_node("a", "service", "Checkout API", {"team": "x"})
    graph.add_edges([("a", "calls", "b"), ("c", "calls", "b"), ("c", "owns", "d")])
    assert [node.id for node in graph.path("checkout", "d").nodes] == list("abcd")
    assert graph.path("a", "d", direction="out") is None
    assert [node.id for node in graph.neighbours("b", depth=2, relation="calls").nodes] == [
        "a",
        "c",
    ]
    assert graph.search("api")[0].properties == {"team": "x"}
    clock.advance(days=2)
    assert graph.remove_edge("c", "calls", "b") and not graph.remove_edge("c", "calls", "b")
    assert graph.path("a", "d") is None and len(graph.path("a", "d", as_of="1d").edges) == 3
    with pytest.raises(NotFoundError):
        graph.neighbours("a", as_of="3d")


def test_a_long_path_needs_no_recursion(db):
    db.graph.add_edges((f"n{a}", "next", f"n{b}") for a, b in pairwise(range(3001)))
    assert len(db.graph.path("n0", "n3000").edges) == 3000 and db.verify().valid


def test_the_commands_and_labels_that_stay_text():
    configure()
    cli("graph", "add", "a", "--type", "service", "--label", 'x"]; click <b>\\')
    cli("graph", "link", "a", "calls", "b")
    assert cli("graph", "export").stdout.split("\n")[1:4] == [
        '  n0["x#34;#93;#59; click #60;b#62;#92;"]',
        '  n1["b"]',
        '  n0 -->|"calls"| n1',
    ]
    assert r'"a" [label="x\"]; click <b>\\"];' in cli("graph", "export", "--format", "dot").stdout
    assert "calls" in cli("graph", "path", "b", "a").stdout
    assert cli_json("graph", "neighbours", "b")["nodes"][0]["type"] == "service"
    assert "service" in cli("graph", "search", "click").stdout
    cli("graph", "unlink", "a", "calls", "b")
    cli("graph", "unlink", "a", "calls", "b", code=2)
