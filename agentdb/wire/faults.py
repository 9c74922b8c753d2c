"""Sort a provider's error into the class that says what to do: by its body, then its status."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

FaultKind = Literal[
    "rate_limit",
    "no_credit",
    "quota",
    "outage",
    "unreachable",
    "auth",
    "forbidden",
    "no_such_model",
    "context",
    "too_large",
    "refusal",
    "bad_tool_call",
    "no_tools",
    "no_attachments",
    "invalid",
]

_DELAY = re.compile(r"(\d{1,9}(?:\.\d+)?)s")
_BAD_KEY = "api key not valid|incorrect api key"

# The first row that matches wins. Codes are matched whole; wording anywhere in the message.
_SIGNS: tuple[tuple[FaultKind, str, str | None], ...] = (
    ("bad_tool_call", "tool_use_failed", "error parsing tool call"),
    (
        "no_credit",
        r"insufficient_quota|credit_balance_exhausted|\w+_spend_limit_(exceeded|reached)"
        "|organization_usage_limit_exceeded|billing_error|billing_hard_limit_reached|billing_not_active"
        "|CreditsError|(Monthly|User)LimitError",
        "credit balance|billing hard limit|insufficient balance"
        "|used all available credits|monthly spending limit|credits are depleted"
        "|(specified|reached your) .{0,40}usage limits",
    ),
    ("quota", "(Go|Free)UsageLimitError", None),
    (
        "context",
        "context_length_exceeded|exceed_context_size_error|request_too_large",
        "prompt is too long|maximum context length|exceeds? .{0,30}context (window|length|size)"
        "|exceeds? context limit|than the context length|context length of only"
        "|reduce the length of the messages|exceeds the maximum number of tokens allowed"
        "|input is too long|maximum prompt length|too large for model with",
    ),
    (
        "no_tools",
        "",
        "(does not|doesn't) support (tools|tool (use|call)|function call)|requires .{0,9}--jinja"
        "|(tools|tool (use|calling)|function calling)\\W{0,2} (is |are )?(not |un)supported"
        "|no endpoints found that support tool|--enable-auto-tool-choice",
    ),
    (
        "no_such_model",
        "model_not_found|not_found_error|model_decommissioned|DeploymentNotFound|ModelError",
        "model .{1,200} not found|is not a valid model|unexpected endpoint",
    ),
    (
        "refusal",
        r"content_filter|invalid_prompt|\w+_policy(_violation)?|ResponsibleAIPolicyViolation",
        "requires moderation|was flagged",
    ),
    ("rate_limit", "rate_limit_exceeded|slow_down|rate_limit_error|RateLimitError", None),
    ("outage", "overloaded_error|server_is_overloaded|server_error", None),
    ("auth", "authentication_error|invalid_api_key|AuthError|API_KEY_INVALID", _BAD_KEY),
    ("forbidden", "permission_error|RegionError|FreeTierError", None),
)
_BY_STATUS: dict[int, FaultKind] = {
    400: "invalid",
    401: "auth",
    402: "no_credit",
    403: "forbidden",
    404: "no_such_model",
    413: "context",
    422: "invalid",
    429: "rate_limit",
}


class Fault(Exception):
    def __init__(
        self,
        kind: FaultKind,
        message: str,
        *,
        retry_after: float | None = None,
        may_retry: bool | None = None,
        parameter: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind: FaultKind = kind
        self.retry_after = retry_after
        self.may_retry = may_retry  # the server's own word, if it gave one
        self.parameter = parameter

    @property
    def passes_by_itself(self) -> bool:
        """Whether it should be over within a minute or so, as when a provider is busy."""
        is_busy = self.kind == "outage" and re.search(r"(?i)^HTTP 529|overloaded", str(self))
        return self.may_retry is not False and bool(is_busy or self.kind == "rate_limit")


def classify(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Fault:
    """`body` is decoded JSON or plain text. Status 200 stands for an error inside a stream."""
    headers = headers or {}
    error = (body.get("error") or body) if isinstance(body, dict) else body
    if isinstance(error, list) and error:
        return classify(error[0], status, headers)
    fields: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
    details = fields["details"] if isinstance(fields.get("details"), dict) else {}
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    codes = [
        str(c) for c in (fields.get("code"), fields.get("type"), details.get("error_code")) if c
    ]
    listed = fields["details"] if isinstance(fields.get("details"), list) else []  # Google's
    listed = [detail for detail in listed if isinstance(detail, dict)]
    codes += [str(detail.get("reason")) for detail in listed]
    message = str(fields.get("message") or fields.get("detail") or error or "no reason given")
    if raw := metadata.get("raw"):
        message += f": {raw}"
    if status == 200:
        inner = (str(fields.get(name)) for name in ("status_code", "code"))
        status = next((int(code) for code in inner if re.fullmatch(r"[45]\d\d", code)), status)
    retry_after = _retry_after(headers)
    if retry_after is None:
        delays = (_DELAY.fullmatch(str(detail.get("retryDelay"))) for detail in listed)
        retry_after = next((float(delay[1]) for delay in delays if delay), None)
    kind = _kind(codes, message, status)
    if kind == "rate_limit" and (status == 413 or "request too large" in message.lower()):
        kind = "too_large"  # more than a whole minute's allowance: waiting cannot help
    elif status == 402 and retry_after is not None and "billing_error" not in codes:
        kind = "rate_limit"  # OpenRouter, while it settles requests in flight
    if message.lstrip().startswith("<"):  # a proxy's HTML page
        message = " ".join(re.sub(r"<[^<>]*>", " ", message).split())
    return Fault(
        kind,
        message if status == 200 else f"HTTP {status}: {message}",
        retry_after=retry_after,
        may_retry={"true": True, "false": False}.get(headers.get("x-should-retry", "")),
        parameter=fields["param"] if isinstance(fields.get("param"), str) else None,
    )


def _kind(codes: list[str], message: str, status: int) -> FaultKind:
    for kind, code_pattern, wording in _SIGNS:
        if any(re.fullmatch(code_pattern, code) for code in codes):
            return kind
        if wording and re.search(wording, message[:4000], re.IGNORECASE):
            return kind
    return _BY_STATUS.get(status, "outage")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0)
    from email.utils import mktime_tz, parsedate_tz

    date = parsedate_tz(headers.get("retry-after", ""))
    return max(mktime_tz(date) - time.time(), 0) if date else None
