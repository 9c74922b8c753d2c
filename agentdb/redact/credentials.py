"""The shapes of credentials. Each pattern runs in linear time."""

from typing import NamedTuple


class Shape(NamedTuple):
    label: str
    triggers: tuple[str, ...]  # cheap substring tests, so most text never meets a pattern
    pattern: str  # group 1 is the secret


# A key follows no letter, unless that letter is a written-out escape such as \n or %20.
_EDGE = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_PEM_BEGIN = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
PEM_END = r"-----END [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
CREDENTIALS = (
    Shape(  # up to the end mark or, in a key that was cut, as far as the base64 goes
        "private-key",
        ("PRIVATE KEY",),
        rf"({_PEM_BEGIN}(?:(?:(?!-----)[\s\S]){{32,16384}}+{PEM_END}"
        r"|(?:(?:\s|\\[nr])*+[A-Za-z0-9+/=]{16,}+)++))",
    ),
    Shape(  # a digit or a capital tells a key from a slug such as sk-learn-cheat-sheet
        "api-key", ("sk-",), _EDGE + r"(sk-(?=[a-z_-]{0,40}[A-Z0-9])[A-Za-z0-9_-]{20,})"
    ),
    Shape(
        "api-key",
        ("gsk_", "hf_", "npm_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "k_live_", "k_test_"),
        _EDGE + r"((?:gsk|hf|npm|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,})",
    ),
    Shape(
        "api-key",
        ("github_pat_", "glpat-", "xox", "AIza", "pypi-AgE"),
        _EDGE + r"((?:github_pat_|glpat-|xox[abeprs]-|AIza|pypi-AgE)[A-Za-z0-9_-]{20,})",
    ),
    Shape("aws-key", ("AKIA", "ASIA"), _EDGE + r"(A[KS]IA[A-Z0-9]{16})(?![A-Za-z0-9])"),
    Shape(
        "aws-key",
        ("ccess_key", "CCESS_KEY", "ccessKey"),
        r"(?i:secret_?access_?key)[\"']? {0,4}[=:] {0,4}[\"']?([A-Za-z0-9/+]{40})",
    ),
    Shape("token", ("eyJ",), r"(?<![\w-])(eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,})"),
    Shape(
        "token",
        ("earer ", "EARER "),
        r"(?i:\bbearer) {1,4}((?=[A-Za-z_.~+/-]{0,64}\d|[A-Za-z]{24})"
        r"[A-Za-z0-9_.~+/-]{11,}[A-Za-z0-9_~+/-]=*)",
    ),
    Shape(
        "password",
        ("asic ",),
        r"(?i:authorization)[\"']?: {0,4}[\"']?[Bb]asic ([A-Za-z0-9+/]{8,}=*)",
    ),
    Shape(  # not a template's {password}, $PASSWORD or <password>
        "password",
        ("://",),
        r"://[^\s:/?#\[\]\"']{0,256}+:(?![{$<\[*]|%[s(])([^\s/?#\"'\[]{1,256})@(?=[\w\[{$])",
    ),
)
