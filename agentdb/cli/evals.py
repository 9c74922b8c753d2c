"""The `eval` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.base.text import counted
from agentdb.cli.common import COUNT, PATH, App, command
from agentdb.cli.fleet import cluster_option
from agentdb.cli.options import only_set, run_options
from agentdb.cli.output import err, out, print_table
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.core import Core
    from agentdb.evals.baseline import Evaluation


@command("eval")
@click.argument("agent")
@click.option("--suite", type=PATH, metavar="FILE", help="Tasks, in JSON or YAML.")
@click.option("--source", "sources", multiple=True, type=PATH, help="Index this too; repeatable.")
@click.option("--update-baseline", is_flag=True, help="Store the result as the baseline.")
@click.option(
    "--baseline", type=PATH, metavar="FILE", help="Compare with this, not the stored one."
)
@click.option(
    "--export-baseline", type=PATH, metavar="FILE", help="Write the stored baseline there."
)
@click.option("--judge-provider", metavar="NAME", help="By default, the agent's own.")
@click.option("--judge-model", metavar="NAME", help="The judge's model.")
@click.option(
    "--replay", is_flag=True, help="Ask the agent's stored tasks again, and report drift."
)
@click.option("--limit", type=COUNT, default=10, metavar="N", help="With --replay: how many (10).")
@click.option(
    "--out", "report", type=PATH, metavar="FILE", help="With --replay: the report's path."
)
@run_options
@cluster_option
def evaluate(
    app: App,
    agent: str,
    suite: Path | None,
    replay: bool,
    limit: int,
    report: Path | None,
    export_baseline: Path | None,
    scheduler: str | None,
    **given: Any,
) -> int:
    """Score an agent on a suite, and exit 1 if it got worse.

    \b
      agentdb eval researcher --suite evals/handbook.yaml --update-baseline
      agentdb eval researcher --replay --limit 20 --model claude-haiku-4-5
    """
    if replay == bool(suite):
        raise UsageError("Give either --suite FILE or --replay.")
    if replay and scheduler:
        raise UsageError("--replay runs here. --scheduler is for --suite.")
    app.terminal.mute()
    if suite is None:
        return _drift(app, agent, limit, report, given)
    db = app.write()
    result = db.evaluate(agent, suite, scheduler=scheduler, **only_set(given))
    app.show(result, lambda: _print_evaluation(result))
    if given["update_baseline"]:
        err("Stored as the baseline." if result.passed else "The baseline was left as it was.")
    if export_baseline:
        _export_baseline(app.core(db), result, export_baseline)
    return int(not result.passed)


def _drift(app: App, agent: str, limit: int, path: Path | None, given: dict[str, Any]) -> int:
    from agentdb.observe.copies import write_copy

    if given["grants"]:
        raise UsageError("--replay denies every protected tool, so it takes no --grant.")
    kept = {name: given[name] for name in given if name.startswith(("provider", "model", "budget"))}
    db = app.write(create=False)
    report = db.drift(agent, limit=limit, **only_set(kept))
    path = path or db.path.with_name(f"drift-{report.tasks[0].now['run_id'][:8]}.json")
    write_copy(app.core(db), path, report)
    rows = (
        (
            d.then["run_id"][:8],
            d.now["run_id"][:8],
            d.similarity,
            "yes" if d.drifted else "no",
            d.task,
        )
        for d in report.tasks
    )
    app.show(
        report, lambda: print_table(("then", "now", "similarity", "drifted", "task"), rows, 60)
    )
    err(f"{report.drifted} of {len(report.tasks)} drifted. Wrote {path}")
    return int(any(drift.now["status"] != "completed" for drift in report.tasks))


def _export_baseline(core: "Core", result: "Evaluation", path: Path) -> None:
    from agentdb.evals.baseline import stored_baseline
    from agentdb.observe.copies import write_copy

    if (baseline := stored_baseline(core.journal, result.agent, result.suite)) is None:
        raise UsageError("There is no baseline to export yet. Add --update-baseline.")
    write_copy(core, path, baseline)
    err(f"Wrote {path}")


def _print_evaluation(result: "Evaluation") -> None:
    def shown(score: float | None, otherwise: str) -> str:
        return otherwise if score is None else f"{score:.2f}"

    rows = (
        (name, shown(score, "not measured"), shown((result.baseline or {}).get(name), ""))
        for name, score in result.metrics.items()
    )
    if result.metrics:
        print_table(("metric", "score", "baseline"), rows)
    verdict = (
        f"{'Passed' if result.passed else 'FAILED'}: {result.agent} on "
        f"{counted(len(result.tasks), 'task')} of {result.suite}"
    )
    out("\n".join([*result.failures, verdict]))


COMMANDS = [evaluate]
