"""Timing, memory and tables."""

import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
NO_MODELS = {"embedder": {"provider": "none"}, "reranker": {"model": "none"}}


def timed(work: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def median_ms(work: Callable[[T], object], inputs: Iterable[T]) -> float:
    return 1000 * statistics.median(timed(work, item)[0] for item in inputs)


def command_seconds(program: str, *arguments: object) -> float:
    """A whole process of a program that is installed beside this Python."""
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def in_fresh_process(work: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """The result, and the process's peak memory in MB."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_peak, (work, *arguments))


def _with_peak(work: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    result = work(*arguments)
    # Not getrusage(): it starts from the parent's peak.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(peak[0]) / 1000


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:#.3g}"

    lines = [columns, ["---"] * len(columns), *rows]
    print("\n" + "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines), flush=True)


def target(
    what: str, value: float, *, least: float | None = None, most: float | None = None
) -> None:
    met = (least is None or value >= least) and (most is None or value <= most)
    bound = f"at least {least:g}" if most is None else f"at most {most:g}"
    print(f"- {what}: {value:.4g} ({bound}: {'met' if met else 'MISSED'})", flush=True)
