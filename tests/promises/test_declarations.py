"""Redaction, erasure and the format's page follow from the declarations, so none may be missing."""

import pkgutil
import sqlite3
from contextlib import closing
from importlib import import_module
from typing import Annotated, Any, get_type_hints

import msgspec
import pytest
from support import CHECKOUT

from agentdb.base.records import Record
from agentdb.base.roles import TAKEN_WHOLE, Data, Role, Text, parts_of_type, roles_of
from agentdb.journal import kinds
from agentdb.journal.kinds import KINDS
from agentdb.journal.kinds.entry import Facts, Kind, kind_of, shapes_of

MAY_HOLD_TEXT = (str, bytes, Any, object, dict, list, tuple)  # the last three without brackets
USERS_OWN = (Role.TEXT, Role.KEY, Role.QUOTED, *TAKEN_WHOLE)

each_kind = pytest.mark.parametrize("declaration", KINDS.values(), ids=KINDS)


def is_struct(hint):
    return isinstance(hint, type) and issubclass(hint, msgspec.Struct)


def reachable_fields(*hints):
    """The name, role and type of each field that a walk by roles comes to."""
    structs = [part for hint in hints for part in parts_of_type(hint) if is_struct(part)]
    for struct in structs:
        roles = {name: role for name, role, _ in roles_of(struct)}
        types = get_type_hints(struct, include_extras=True)
        for name in struct.__struct_fields__:
            yield f"{struct.__name__}.{name}", roles.get(name), types[name]
            if roles.get(name) not in TAKEN_WHOLE:
                inner = filter(is_struct, parts_of_type(types[name]))
                structs.extend(found for found in inner if found not in structs)


def without_a_role(declaration):
    return [
        name
        for name, role, hint in reachable_fields(*shapes_of(declaration))
        if role is None and any(part in MAY_HOLD_TEXT for part in parts_of_type(hint))
    ]


def test_every_kind_is_listed_under_a_tag_of_its_own():
    found = pkgutil.walk_packages(kinds.__path__, f"{kinds.__name__}.")
    declared = {
        value
        for module in found
        for value in vars(import_module(module.name)).values()
        if isinstance(value, type) and issubclass(value, Kind) and value is not Kind
    }
    assert declared == set(KINDS.values())
    assert all(kind_of(value) != value.__name__ for value in declared), "give it a tag"


@each_kind
def test_a_kind_says_what_it_records(declaration):
    assert (vars(declaration).get("__doc__") or "").strip()


@each_kind
def test_every_field_that_can_hold_text_has_a_role(declaration):
    _, payload = shapes_of(declaration)
    assert payload is type(None) or is_struct(payload), "only a struct's fields can have roles"
    assert without_a_role(declaration) == []


@each_kind
def test_facts_hold_nothing_that_may_have_to_be_erased(declaration):
    facts, _ = shapes_of(declaration)
    assert [name for name, role, _ in reachable_fields(facts) if role in USERS_OWN] == []


class Signed(Record, frozen=True):
    blocks: list[str]


class Line(Record, frozen=True):
    declared: Text
    bare: str | None
    replies: tuple["Line", ...]


class NoteFacts(Facts, frozen=True):
    count: int
    label: str


class Note(Record, frozen=True):
    data: Data
    signed: Annotated[Signed, Role.SIGNED]
    anything: Any
    mapping: dict
    lines: list[Text | Line]  # the role of the strings says nothing of a struct beside them


class NoteEntry(Kind[NoteFacts, Note], frozen=True, tag="note"):
    pass


def test_a_field_without_a_role_is_caught_at_any_depth():
    expected = ["NoteFacts.label", "Note.anything", "Note.mapping", "Line.bare"]
    assert without_a_role(NoteEntry) == expected


def test_every_kind_in_a_released_file_is_declared():
    stored = set()
    for path in (CHECKOUT / "fixtures").glob("*.db"):
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            stored.update(kind for (kind,) in connection.execute("SELECT kind FROM entries"))
    assert "run" in stored
    assert stored - KINDS.keys() == set()
