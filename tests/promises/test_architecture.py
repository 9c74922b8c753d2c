"""What `lint-imports` cannot see."""

import ast
import re

import pytest
from support import CHECKOUT

STATEMENT = re.compile(r"\s*(SELECT|INSERT|UPDATE|DELETE|WITH|CREATE|PRAGMA) ")
# Querying or copying whole files is their job.
MIRRORS = {"folder.py", "mirrored.py", "postgres.py", "qdrant.py"}


def statements_in(folder):
    return [
        f"{path.name}:{node.lineno}"
        for path in (CHECKOUT / "agentdb" / folder).rglob("*.py")
        if path.name not in MIRRORS
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and STATEMENT.match(str(node.value))
    ]


@pytest.mark.parametrize("folder", ["cli", "web", "integrations", "engine", "tools", "agents"])
def test_presenters_and_the_engine_write_no_sql(folder):
    assert (CHECKOUT / "agentdb" / folder).is_dir()
    assert statements_in(folder) == []


def test_the_journal_does():
    assert statements_in("journal")


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as on Debian 12, `re` matches `(?:a)*+` wrongly. Write `(?>(?:a)*)`."""
    possessive = re.compile(r"(?<![\\(])\)(?:[*+?]|\{+[\d,]+\}+)\+")
    sources = (CHECKOUT / "agentdb").rglob("*.py")
    assert [path.name for path in sources if possessive.search(path.read_text())] == []
