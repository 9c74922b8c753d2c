"""Store the values of channels: each version once, and a list that grows by what was added."""

import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import langchain_core.messages as messages
import msgspec
from langgraph.store.base import Item, SearchItem
from langgraph.types import Send
from pydantic import SecretBytes, SecretStr, v1

from agentdb.base.portable import Codec, Form, UnportableError
from agentdb.engine.failures import exception_of, failure_of
from agentdb.journal import Journal
from agentdb.journal.kinds.entry import DamagedEntryError, RemovedError
from agentdb.journal.kinds.steps import Failure
from agentdb.journal.kinds.threads import CheckpointEntry, Held
from agentdb.redact import Audience, Seals, Vault

_CACHED = 512  # values
# That module loads its classes on first use, and a file can name only those that are loaded.
_LOADED = [getattr(messages, name) for name in messages.__all__ if "Message" in name]


def _error_apart(error: BaseException) -> Any:
    failure = failure_of(error if isinstance(error, Exception) else Exception(repr(error)))
    return msgspec.json.decode(msgspec.json.encode(failure))


def _item_apart(item: Item) -> Any:
    names = (*Item.__slots__, "score") if isinstance(item, SearchItem) else Item.__slots__
    return {name: getattr(item, name) for name in names}


def _secret_form(kind: type) -> Form:
    """Under this name, its value is redacted whatever its shape."""
    return Form(
        kind, lambda it: {"password": it.get_secret_value()}, lambda it: kind(it["password"])
    )


CODEC = Codec(
    {
        "send": Form(
            Send,
            lambda send: {name: getattr(send, name) for name in Send.__slots__},
            lambda fields: Send(**fields),
        ),
        "search item": Form(SearchItem, _item_apart, lambda fields: SearchItem(**fields)),
        "item": Form(Item, _item_apart, lambda fields: Item(**fields)),
        **{kind.__name__: _secret_form(kind) for kind in (SecretStr, SecretBytes)},
        **{f"v1 {kind.__name__}": _secret_form(kind) for kind in (v1.SecretStr, v1.SecretBytes)},
        "error": Form(
            BaseException, _error_apart, lambda data: exception_of(msgspec.convert(data, Failure))
        ),
    }
)


def encoded(value: Any, what: str) -> Any:
    try:
        return CODEC.encode(value)
    except UnportableError as error:
        raise UnportableError(f"{what} was not written: {error}.") from None


def decoded(data: Any, vault: Vault) -> Any:
    """As the graph gave it. Only a secret that the host no longer has stays a placeholder."""
    vault.require_key_for(data)
    return CODEC.decode(vault.restored(data, Audience.PROGRAM))


@dataclass
class _Value:
    data: Any  # as the file has it
    seals: Seals
    items: list[Any] | None = None  # a list's, decoded. They are ours, so nobody changes them


class Values:
    """Call its methods in a transaction, and `clear` it after any removal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._cache: OrderedDict[tuple[str, str], _Value] = OrderedDict()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def stored(self, entry: CheckpointEntry, held: Held) -> tuple[Any, Seals]:
        value = self._value(entry, held)
        return value.data, value.seals

    def held(self, channel: str, value: Any, parent: CheckpointEntry | None, is_new: bool) -> Held:
        """How a checkpoint after `parent` stores it."""
        earlier = (
            old for old in (parent.payload.values if parent else ()) if old.channel == channel
        )
        what = f'The channel "{channel}"'
        if parent and (old := next(earlier, None)):
            at = old.at if old.at and old.keeps is None else str(parent.id)
            if not is_new:
                return Held(channel, at=at)
            base = self._value(parent, old) if type(value) is list else None
            if base and type(base.data) is list and (keeps := self._common_start(base, value)):
                return Held(channel, encoded(value[keeps:], what), at, keeps)
        return Held(channel, encoded(value, what))

    def note(self, entry: CheckpointEntry, given: list[Held]) -> None:
        """Keep the lists of a new checkpoint at hand. `given` are its values before redaction."""
        for held, unredacted in zip(entry.payload.values, given, strict=True):
            if type(held.value) is list:
                value = self._value(entry, held)
                base = self._cache.get((str(held.at), held.channel), _Value(None, {}))
                if not held.keeps or base.items is not None:
                    value.items = (base.items or [])[: held.keeps] + CODEC.decode(unredacted.value)

    def _common_start(self, base: _Value, items: list[Any]) -> int:
        if base.items is None:
            vault = self._journal.vaults.new(base.seals)
            base.items = CODEC.decode(vault.restored(base.data, Audience.PROGRAM))
        count = 0
        with suppress(Exception):  # an array in a message does not say whether it is equal
            for old, new in zip(base.items or (), items, strict=False):
                if type(old) is not type(new) or not _is_equal(old, new):
                    break
                count += 1
        return count

    def _value(self, entry: CheckpointEntry, held: Held) -> _Value:
        id, seals = str(entry.id), dict(entry.seals)
        if held.at and held.keeps is None:
            id, held = held.at, Held(held.channel, at=held.at)
        key, chain = (id, held.channel), [held]
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
            seen = set()
            while (at := chain[-1].at) and (at, held.channel) not in self._cache:
                link, more = self._held_at(at, held.channel, is_repeat=at in seen)
                chain.append(link)
                seals |= more
                seen.add(at)
            data = self._cache[at, held.channel].data if at else chain.pop().value
            if at and (earlier := self._cache[at, held.channel].seals):
                seals = {**earlier, **seals}
            data = list(data) if any(link.keeps is not None for link in chain) else data
            for link in (link for link in reversed(chain) if link.keeps is not None):
                data[link.keeps :] = link.value
            self._cache[key] = value = _Value(data, seals)
            if len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
            return value

    def _held_at(self, id: str, channel: str, *, is_repeat: bool) -> tuple[Held, Seals]:
        entry = self._journal.with_id(id, CheckpointEntry)
        if entry and (entry := self._journal.revised(entry)).body is None:
            raise RemovedError(entry.seq)
        values = entry.payload.values if entry and not is_repeat else ()
        if entry and (held := next((held for held in values if held.channel == channel), None)):
            return held, entry.seals
        raise DamagedEntryError(entry.seq if entry else 0)


def _is_equal(old: Any, new: Any) -> bool:
    if isinstance(old, messages.BaseMessage):  # these come by the thousand, so speed counts
        return (vars(old), old.model_extra) == (vars(new), new.model_extra)
    # Not `==`, for which 1 is True, and a dataclass may leave out a field.
    return msgspec.json.encode(CODEC.encode(old)) == msgspec.json.encode(CODEC.encode(new))
