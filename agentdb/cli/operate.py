"""status, health, feedback and ui."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agentdb.base.text import brief
from agentdb.cli.common import PATH, App, agent_option, command, limit_option
from agentdb.cli.output import dollars, err, out, print_table

if TYPE_CHECKING:
    from agentdb.observe.learner import Learning
    from agentdb.observe.status import AgentStatus


@command()
@agent_option
@click.option("--alerts", is_flag=True, help="List anomalies, newest first.")
@click.option("--learner", is_flag=True, help="Show scores by band, their trend, and patterns.")
@limit_option
def status(app: App, agent: str | None, alerts: bool, learner: bool, limit: int) -> None:
    """Show each agent's runs, errors, cost, latency and quality.

    \b
      agentdb status --alerts
    """
    from agentdb.observe.status import status_of

    files = (db for _, db in app.folder()) if app.path.is_dir() else [app.read()]
    if alerts:
        every = (alert for db in files for alert in db.alerts(agent, limit))
        once = {(alert["run_id"], alert["kind"], alert["message"]): alert for alert in every}
        found = sorted(once.values(), key=lambda alert: alert["recorded_at"], reverse=True)[:limit]
        rows = (
            (a["recorded_at"][:19], a["agent"], a["kind"], a["run_id"][:8], a["message"])
            for a in found
        )
        app.show(
            found,
            lambda: (
                print_table(("time (UTC)", "agent", "kind", "run", "what"), rows)
                if found
                else err("No alerts.")
            ),
        )
    elif learner:
        learned = [learning for db in files for learning in db.learning(agent)]
        app.show(learned, lambda: _print_learning(learned, limit))
    else:
        figures = status_of(
            (app.core(db).journal for db in files), agent, may_overlap=app.path.is_dir()
        )
        app.show(figures, lambda: _print_status(figures) if figures else err("No run has ended."))


@command(takes_user=False)
@click.option("--online", is_flag=True, help="Also call each provider.")
def health(app: App, online: bool) -> int:
    """Check journal, store, agents, models and providers, for a monitor.

    Exits 0 if healthy, 1 if degraded and 2 if unhealthy.

    \b
      agentdb health --json
    """
    from agentdb import operations
    from agentdb.observe.checks import LEVELS

    result = operations.health(
        app.path, config=app.config_path, listener=app.terminal, online=online
    )
    lines = [f"{check.status:<8}{check.name}: {check.message}" for check in result.checks]
    app.show(result, lambda: out("\n".join([*lines, result.status.capitalize()])))
    return LEVELS.index(result.status)


@command()
@click.argument("run_id", metavar="RUN")
@click.argument("score", type=float)
@click.option("--comment", metavar="TEXT", help="What was good or bad; later prompts show it.")
def feedback(app: App, run_id: str, score: float, comment: str | None) -> None:
    """Score a run from 0 to 1, so that its agent learns from it.

    \b
      agentdb feedback last 0.2 --comment "It quoted the old price list"
    """
    result = app.write(create=False).feedback(run_id, score, comment=comment)
    learned = f" It is now a learned {result.learned}." if result.learned else ""
    app.show(result, lambda: out(f"Scored run {result.run_id[:8]} {score:g}.{learned}"))


@command(takes_user=False)
@click.argument("file", required=False, type=PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--open", "browse", is_flag=True, help="Open it in your browser.")
def ui(app: App, file: Path | None, port: int, browse: bool) -> None:
    """Serve a read-only viewer of a file, on this machine only.

    \b
      agentdb ui received.db --open
    """
    from agentdb import operations

    with operations.ui(file or app.db_path, config=app.config_path, port=port) as viewer:
        app.show({"url": viewer.url}, lambda: out(viewer.url))
        err("Whoever has that URL can read the file. Ctrl-C stops the viewer.")
        if browse:
            click.launch(viewer.url)
        viewer.serve_forever()


def _print_status(agents: list["AgentStatus"]) -> None:
    def quality(score: float | None, scored: int) -> str:
        return (
            ""
            if score is None
            else f"{score:.2f} ({f'{scored:,} scored' if scored else 'baseline'})"
        )

    rows = (
        (
            status.agent,
            name,
            f.runs,
            f.errors,
            f.tool_errors,
            dollars(f.cost_usd, is_estimated=f.estimated_cost_usd > 0),
            f.tokens,
            f.latency_ms,
            quality(f.quality, f.scored),
        )
        for status in agents
        for name, f in status.windows.items()
    )
    counts = ("runs", "errors", "tool errors")
    print_table(("agent", "window", *counts, "cost", "tokens", "mean ms", "quality"), rows)


def _print_learning(agents: list["Learning"], limit: int) -> None:
    for agent in agents:
        bands = ", ".join(f"{count:,} {band}" for band, count in agent.bands.items())
        out(f"{agent.agent}: {bands}; trend: {agent.trend or 'too few scores'}")
        for item in (*agent.patterns[-limit:], *agent.antipatterns[-limit:]):
            out(f"  {item.metadata['kind']} {item.id[:8]}: {brief(item.content)}")
    if not agents:
        err("No run has ended.")


COMMANDS = [status, health, feedback, ui]
