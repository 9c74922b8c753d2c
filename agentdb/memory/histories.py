"""Read a chat history as other tools export it: a JSON list, an object of one, or JSON lines."""

import json
from pathlib import Path
from typing import Any

from agentdb.base.files import read_text
from agentdb.base.records import Json
from agentdb.errors import UsageError


def read_history(path: Path, conversation: str, max_bytes: int) -> dict[str, list[Json]]:
    """Messages by conversation. `conversation` is for those that name none."""
    text = read_text(path, UsageError, max_bytes)
    found: dict[str, list[Json]] = {}
    for record in _records(text, path):
        name = _conversation(record, conversation)
        is_bundle = isinstance(record, dict) and isinstance(record.get("messages"), list)
        for message in record["messages"] if is_bundle else [record]:
            found.setdefault(_conversation(message, name), []).append(message)
    if not found:
        raise UsageError(f"{path} holds no messages.")
    return found


def _records(text: str, path: Path) -> list[Any]:
    """One JSON value after another, however they are spread over lines."""
    decoder, position = json.JSONDecoder(strict=False), 0
    records: list[Any] = []
    while True:
        while position < len(text) and text[position] in " \t\n\ufeff":
            position += 1
        if position == len(text):
            return records
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path} is not valid JSON: line {error.lineno}: {error.msg}."
            ) from None
        except ValueError:  # Python's limit on the digits of an integer
            raise UsageError(f"{path} holds a number that is too long to read.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply.") from None
        records += value if isinstance(value, list) else [value]


def _conversation(record: Any, default: str) -> str:
    fields = record if isinstance(record, dict) else {}
    return str(fields.get("conversation") or fields.get("conversation_id") or default)
