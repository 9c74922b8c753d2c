"""What one model has refused, and how later requests do without it. Each change gets a notice."""

import dataclasses
import re
from collections.abc import Callable

from msgspec.structs import replace

from agentdb.base.records import Json, ToolSpec
from agentdb.providers.tool_fallbacks import without_tools
from agentdb.providers.vendors import Route
from agentdb.wire.faults import Fault
from agentdb.wire.formats import FORMATS
from agentdb.wire.requests import Need, Request
from agentdb.wire.schemas import fitted_tool

# A request works without these, so one is dropped if a server objects to it by name.
_OPTIONAL = ("stream_options", "include", "store", "truncate", "shift")
_OTHER_CAP = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_SCHEMA, _REASONING = "the output schema", "earlier reasoning"
_WORDS_FOR = {
    _SCHEMA: {
        "response_format",
        "json_schema",
        "schema",
        "schemas",
        "format",
        "structured",
        "grammar",
    },
    _REASONING: {"reasoning", "thinking", "signature", "encrypted", "encrypted_content"},
    "reasoning_effort": {"effort", "think", "thinking"},
    "stop": {"stop_sequences"},
}
_ASKING_FOR: dict[Need, str] = {
    "reasoning_content": r"(?i)missing .?reasoning_content|reasoning_content.{0,60}(must|missing)",
    "thought_signature": r"missing a .?thought_signature",
    "mistral": r"with a length of 9|role 'user' after role 'tool'",
}
_ANY_FORMAT_TAKES = ("max_output_tokens", "extra_body")


class Quirks:
    def __init__(self, route: Route, notice: Callable[[str], None]) -> None:
        self.refuses_tools = False
        self.route = route
        self._notice = notice
        self._name = f"{route.provider} ({route.model})"
        self._rejected: set[str] = set()
        self._tools: tuple[tuple[ToolSpec, ...], tuple[ToolSpec, ...]] = ((), ())  # given, fitted

    def fitted(self, request: Request) -> Request:
        """The request as this model gets it, with its provider's settings under the run's."""
        route, settings = self.route, self.route.settings | request.settings
        if (tools := self._tools)[0] != request.tools:
            tools = self._tools = (request.tools, tuple(map(fitted_tool, request.tools)))
        request = replace(request, tools=tools[1])
        if _REASONING in self._rejected:
            messages = [replace(message, reasoning=None) for message in request.messages]
            request = replace(request, messages=messages)
        if self.refuses_tools:
            request = without_tools(request)
        if settings.tool_choice == "none" and not self._keeps_unusable_tools():
            request = replace(request, tools=())
        # A model that must call a tool in every reply could never answer.
        if settings.tool_choice and (
            not request.tools or (settings.tool_choice != "none" and request.results)
        ):
            settings = replace(settings, tool_choice=None)
        for name in settings.given:
            if name not in (*FORMATS[route.format].builder.settings, *_ANY_FORMAT_TAKES):
                self._notice(
                    f"{self._name} is not sent {name}: the {route.format} format lacks it."
                )
                settings = replace(settings, **{name: None})
            elif name in self._rejected:
                settings = replace(settings, **{name: None})
        hinders_tools = request.tools and not route.vendor.takes_schema_with_tools
        schema = None if hinders_tools or _SCHEMA in self._rejected else request.output_schema
        return replace(request, settings=settings, output_schema=schema)

    def without_rejected(self, body: Json) -> Json:
        for name in self._rejected & body.keys() & {*_OPTIONAL, *_OTHER_CAP}:
            value = body.pop(name)
            if name in _OTHER_CAP:  # the budget rests on the cap, so it is renamed, not dropped
                body[_OTHER_CAP[name]] = value
        return body

    def learn(self, fault: Fault, request: Request) -> bool:
        """Note what the fault objects to. Returns whether a request will now be different."""
        if fault.kind == "no_tools" and not self.refuses_tools:
            self.refuses_tools = True
            self._notice(
                f"{self._name} does not support tools: "
                "searching first, then answering without them."
            )
            return True
        if fault.kind == "invalid" and (need := self._need_in(fault)):
            self.route = dataclasses.replace(self.route, learnt=self.route.learnt | {need})
            return True
        if fault.kind == "invalid" and (part := self._objection(fault, self.fitted(request))):
            self._rejected.add(part)
            self._notice(f"{self._name} rejects {part}; asking again without it.")
            return True
        return False

    def _need_in(self, fault: Fault) -> Need | None:
        """A gateway does not say which vendor is behind it, but passes on that vendor's errors."""
        named = (need for need, words in _ASKING_FOR.items() if re.search(words, str(fault)))
        new = (need for need in named if need not in self.route.needs)
        return next(new, None) if self.route.format == "chat" else None

    def _keeps_unusable_tools(self) -> bool:
        """Anthropic wants the tools that a history has used, and for OpenAI it keeps the cache."""
        return self.route.format == "anthropic" or self.route.vendor.takes_schema_with_tools

    def _objection(self, fault: Fault, sent: Request) -> str | None:
        words = set(re.findall(r"\w+", f"{fault.parameter} {fault}".lower()))
        parts = [
            *_OPTIONAL,
            *(name for name in sent.settings.given if name not in _ANY_FORMAT_TAKES),
        ]
        if self.route.format == "chat":
            parts.append(self.route.vendor.cap_field)
        if sent.output_schema:
            parts.append(_SCHEMA)
        if any(message.reasoning for message in sent.messages):
            parts.append(_REASONING)
        named = (part for part in parts if part in words or words & _WORDS_FOR.get(part, set()))
        return next((part for part in named if part not in self._rejected), None)
