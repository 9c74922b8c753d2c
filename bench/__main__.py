import importlib
import os
import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import apsw
import click

NAMES = [
    *(
        "short_runs",
        "steps",
        "turns",
        "streams",
        "startup",
        "indexing",
        "first_answer",
        "scifact",
        "models",
        "vectors",
    ),
    *("million", "locomo", "memory", "users", "verify", "linear", "redaction", "erasure"),
    *("many_runs", "cluster", "relay", "workspace", "checkpointer", "stores", "viewer"),
    "sizes",
]
NEED_DATA = {"scifact", "models", "vectors", "million", "locomo", "startup", "indexing", "users"}
NEED_DATA |= {"short_runs", "relay", "workspace", "checkpointer", "stores", "first_answer"}


@click.command(epilog=f"NAMES, by default all: {' '.join(NAMES)}")
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[NAMES]...")
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    envvar="AGENTDB_TEST_DATA",
    help="The folder of public data that docs/benchmarks.md describes.",
)
def main(names: tuple[str, ...], data: Path | None) -> None:
    """Print each benchmark's tables as Markdown. Run nothing else on the machine meanwhile."""
    print(machine())
    for name in names or NAMES:
        if name in NEED_DATA and data is None:
            print(f"\nSkipped {name}: it needs --data.")
            continue
        module = importlib.import_module(f"bench.{name}")
        print(f"\n## {name}\n\n{module.__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            module.run(data)
            os.chdir("/")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    peers = re.findall(r"^[\w-]+", Path(__file__).with_name("peers.txt").read_text(), re.MULTILINE)
    versions = [f"{name} {version(name)}" for name in ("onnxruntime", "sqlite-vec", *peers)]
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, Python "
        f"{platform.python_version()}, SQLite {apsw.sqlite_lib_version()}\n{', '.join(versions)}"
    )


if __name__ == "__main__":
    main()
