"""Markdown as nested lists, from which the page builds elements. No HTML is ever made.

A node is a text, or [tag, attributes, children].
"""

from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

from agentdb.base.citations import group_at
from agentdb.base.records import as_json

_MAX_CHARS = 200_000  # a longer text stays plain


def markdown_tree(text: str) -> list[Any]:
    try:
        if len(text) <= _MAX_CHARS:
            tree = _children(SyntaxTreeNode(_parser().parse(text)))
            if tree or not text.strip():
                return tree
    except RecursionError:
        pass
    return [["pre", {}, [text]]]


def _children(node: SyntaxTreeNode) -> list[Any]:
    return [part for child in node.children for part in _parts(child)]


def _parts(node: SyntaxTreeNode) -> list[Any]:
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [["br", {}, []]]
        case "code_inline" | "citation":
            return [[node.tag, node.meta, [node.content]]]
        case "fence" | "code_block":
            return [["pre", {}, [node.content.removesuffix("\n")]]]
        case "image":  # it would be loaded from outside
            return [["a", {"href": node.attrs["src"]}, ["image: ", *_children(node)]]]
    if node.type == "inline" or node.hidden:
        return _children(node)
    return [[node.tag, node.attrs, _children(node)]]


def _citation(state: StateInline, silent: bool) -> bool:
    """Before other rules, since a path such as __init__.py would pass for emphasis."""
    group = group_at(state.src, state.pos)
    if not group or group[1] > state.posMax:
        return False
    found, end = group
    if len(found) == 1:  # it takes its brackets in
        found = [found[0]._replace(start=state.pos, end=end)]
    if not silent:
        for cited in found:
            state.pending += state.src[state.pos : cited.start]
            token = state.push("citation", "cite", 0)
            token.content, token.meta = state.src[cited.start : cited.end], as_json(cited.span)
            state.pos = cited.end
        state.pending += state.src[state.pos : end]
    state.pos = end
    return True


@cache
def _parser() -> MarkdownIt:
    """Without definitions of links, which would vanish from the text, and with any depth."""
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 10_000})
    parser.inline.ruler.before("link", "citation", _citation)
    return parser.enable(["table", "strikethrough"]).disable("reference")
