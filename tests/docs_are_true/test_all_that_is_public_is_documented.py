"""Nothing public goes undocumented, and no public name changes unnoticed."""

import re
import subprocess
import sys

import click
import pytest
from support import CHECKOUT, cli, surface

from agentdb.errors import MissingExtraError
from agentdb.host.extras import require_extra
from agentdb.providers.vendors import VENDORS
from agentdb.store.schema import ddl


def code_in(page):
    return re.findall(r"`([^`\n]+)`", (CHECKOUT / "docs" / page).read_text())


def test_every_command_has_an_example_and_every_flag_has_help():
    for name, command in surface.commands():
        assert name in command.help.partition("\b")[2]
        assert all(p.help for p in command.params if isinstance(p, click.Option)), name


def test_the_generated_pages_are_up_to_date():
    for page, text in surface.generated_pages().items():
        assert page.read_text() == text, "run `make reference`"


def test_every_config_key_and_variable_is_documented():
    documented = code_in("config.md")
    for key in surface.config_keys():
        ends = [key.split(".", n)[-1] for n in range(key.count(".") + 1)]
        assert any(f"{name}.".startswith(f"{end}.") for name in documented for end in ends), key
    source = "".join(path.read_text() for path in (CHECKOUT / "agentdb").rglob("*.py"))
    assert set(re.findall(r'"(AGENTDB_\w+)"', source)) - set(documented) == {"AGENTDB_SHELL_CALL"}


def test_every_table_vendor_and_python_name_is_documented():
    views = set(re.findall(r"CREATE VIEW (?!derive_)(\w+)", ddl()))
    assert views <= set(surface.TABLES) <= set(code_in("sql.md"))
    models = {vendor.default_model for name, vendor in VENDORS.items() if name != "local"}
    assert {*VENDORS, *models} - {None} <= set(code_in("providers.md"))
    words = {word for code in code_in("python.md") for word in re.findall(r"\w+", code)}
    assert {name for _, name, _ in surface.members()} - words == set()


def test_the_snapshot_has_the_public_names_of_today():
    advice = "if it is meant, run `make reference`, and put any break in CHANGELOG.md"
    assert surface.surface() == surface.pinned(), advice


def test_the_shell_completes_commands():
    script = cli("completion", "bash").stdout
    asking = 'COMP_WORDS=(agentdb ver); COMP_CWORD=1; _agentdb_completion "$0"; echo $COMPREPLY'
    command = ["bash", "-c", f"{script}\n{asking}", sys.executable.rpartition("/")[0] + "/agentdb"]
    assert subprocess.check_output(command, text=True) == "verify\n"


def test_the_core_imports_no_extra_and_a_missing_one_names_its_command(monkeypatch):
    extras = ("mcp", "distributed", "psycopg", "opentelemetry", "sentry_sdk", "pypdf")
    extras += ("lxml", "openpyxl", "pptx", "qdrant_client")
    script = (
        f"import sys, agentdb.cli\nsys.modules.update(dict.fromkeys({extras}))\nagentdb.cli.main()"
    )

    def without_extras(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True
        )

    (tasks := CHECKOUT.cwd() / "t.jsonl").write_text('{"task": "Go"}')
    for arguments in (["run", "Go"], ["batch", tasks], ["status", "--db", "."], ["health"]):
        assert without_extras(*arguments).returncode == 0
    for extra, arguments in (
        ("mcp", ["mcp"]),
        ("postgres", ["mirror", "--to", "unused"]),
        ("qdrant", ["mirror", "--to", "qdrant+file:unused"]),
        ("dask", ["batch", tasks, "--scheduler", "unused"]),
    ):
        done = without_extras(*arguments)
        assert (
            done.returncode == 2
            and f"-m pip install --editable '{CHECKOUT}[{extra}]'" in done.stderr
        )
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(MissingExtraError, match=r"\[otel\]"):
        require_extra("otel")
