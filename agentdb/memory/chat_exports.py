"""ChatGPT's and Claude's exports: the branch of each chat that was kept, as it was shown."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agentdb.base.attachments import Attachment
from agentdb.base.records import Json
from agentdb.memory.message_forms import VERBATIM, Abandoned

_CLAUDES_ROOT = "00000000-0000-4000-8000-000000000000"
# ChatGPT draws these as links and cards. Private-use characters enclose a kind and its fields.
_MARK = re.compile("( ?)(\ue200[^\ue200\ue201\n]*\ue201|\u3010[\\d:]+\u2020[^\u3010\u3011]*\u3011)")
_LOOSE_MARKS = re.compile("\ue200[^\ue200\ue201\\s]*$|[\ue200-\ue206]")


def chatgpt_messages(chat: Json, unread: set[str]) -> Iterator[Json]:
    nodes, at = chat["mapping"], chat.get("create_time")
    messages = {id: node.get("message") or {} for id, node in nodes.items()}
    by_time = sorted(nodes, key=lambda id: float(messages[id].get("create_time") or 0))
    parents = {id: nodes[id].get("parent") for id in by_time}
    kept, abandoned = _branches(parents, chat.get("current_node"), unread)
    times: dict[str | None, Any] = {None: at}  # a message without one has that of the one before
    for id in kept:
        if shown := _chatgpt_message(messages[id], unread):
            at = messages[id].get("create_time") or at
            yield shown | {"at": at}
        times[id] = at
    for id in abandoned:
        times[id] = times[parents[id]]
        if shown := _chatgpt_message(messages[id], set()):
            times[id] = messages[id].get("create_time") or times[id]
            yield Abandoned(shown, at=times[id])


def _chatgpt_message(message: Json, unread: set[str]) -> Json | None:
    content, tool = message.get("content") or {}, message.get("recipient") or "all"
    parts = content.get("parts") or [content.get("text") or content.get("result")]
    if not any(parts):
        unread.update({str(content.get("content_type"))} - {"text"} if message else ())
        return None
    author, about = message["author"], message.get("metadata") or {}
    if tool != "all":
        call = {"type": "tool_call", "name": tool, "arguments": "".join(map(str, parts))}
        return {"author": author, "content": [call]}
    original = {"author": author, "content": parts}
    if author.get("role") != "user":
        parts = [_as_shown(part, about) if isinstance(part, str) else part for part in parts]
    elif about.get("is_visually_hidden_from_conversation"):
        author = {"role": "system"}
    shown = {"author": author, "content": parts}
    return shown if shown == original else shown | {VERBATIM: original}


def claude_messages(chat: Json, unread: set[str]) -> list[Json]:
    messages = chat["chat_messages"]
    if all(message.get("uuid") and "parent_message_uuid" in message for message in messages):
        by_time = sorted(messages, key=lambda message: message.get("created_at") or "")
        by_id = {message["uuid"]: message for message in by_time}
        parents = {
            id: None
            if message["parent_message_uuid"] == _CLAUDES_ROOT
            else message["parent_message_uuid"]
            for id, message in by_id.items()
        }
        if any(message["parent_message_uuid"] for message in messages):
            kept, abandoned = _branches(parents, chat.get("current_leaf_message_uuid"), unread)
            return [
                *(_claude_message(by_id[id], unread) for id in kept),
                *(Abandoned(_claude_message(by_id[id], set())) for id in abandoned),
            ]
    return [_claude_message(message, unread) for message in messages]


def _branches(
    parents: dict[str, str | None], last: str | None, unread: set[str]
) -> tuple[list[str], list[str]]:
    """A chat is a tree, since messages can be edited. `parents` has the oldest message first.

    Returns the branch that was kept, and the messages of the others, each after its parent.
    """
    if last not in parents:
        inner = set(parents.values())
        last = next((id for id in reversed(parents) if id not in inner), None)
    branch: dict[str, None] = {}
    while last in parents and last not in branch:
        branch[last], last = None, parents[last]
    if last or not branch:  # a link is broken, so which of them were shown is unknown
        return list(parents), []
    if len(branch) < len(parents):
        unread.add("other versions of edited messages")
    children: dict[str | None, list[str]] = {}
    for id, parent in parents.items():
        children.setdefault(parent, []).append(id)
    connected = list(children.get(None, ()))
    for id in connected:
        connected += children.get(id, ())
    return list(reversed(branch)), [id for id in connected if id not in branch]


def _as_shown(text: str, about: Json) -> str:
    references = about.get("content_references") or ()
    captions = {each.get("matched_text"): each.get("alt") for each in references}

    def shown(mark: re.Match[str]) -> str:
        words = _words_of(mark[2], captions.get(mark[2]))
        is_glued = text[mark.end() : mark.end() + 1].isalnum()
        return mark[1] + words if words or is_glued else ""

    return _LOOSE_MARKS.sub("", _MARK.sub(shown, text))


def _words_of(mark: str, caption: Any) -> str:
    """A citation is no part of its sentence, but a name or a link's title is."""
    kind, *fields = mark[1:-1].split("\ue202")
    if not fields or kind.endswith("cite"):
        return ""
    if kind.endswith("entity"):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return str(json.loads(fields[0])[1])
    return str(caption or (fields[0] if kind in ("url", "link", "video", "navlist") else ""))


def _claude_message(message: Json, unread: set[str]) -> Json:
    files = [file for file in message.get("attachments") or () if file.get("extracted_content")]
    if message.get("files"):
        unread.add("files, of which the export has only the names")
    content = message.get("content") or []
    if isinstance(content, list):
        content = [part for part in content if part.get("type") != "text" or part.get("text")]
    return {
        "sender": message.get("sender"),
        "content": content or message.get("text") or "",
        "at": message.get("created_at"),
        "attachments": [
            Attachment(
                file["extracted_content"].encode(errors="replace"),
                "text/plain",
                file.get("file_name"),
            )
            for file in files
        ],
    }
