from pathlib import Path
from typing import Annotated, Any

import typer

from drillyard.cli.options import EnvArgs, EnvName, Json, json_output, stdout_to_stderr
from drillyard.core.episode import Split
from drillyard.report.terminal import Terminal
from drillyard.report.wording import breakdown_lines, gain_text, policy_line


def command(
    env: EnvName,
    policies: Annotated[
        list[str],
        typer.Option(
            "--policy", metavar="P", help="oracle, novice, random, a model, a run folder or a URL. Two are compared."
        ),
    ],
    env_args: EnvArgs = None,
    episodes: Annotated[str, typer.Option(metavar="N|all", help="Episodes for each policy.")] = "48",
    split: Annotated[Split, typer.Option(help="Whose tasks to play.")] = "eval",
    seed: Annotated[int, typer.Option(help="Fixes the choice of tasks and the sampling.")] = 0,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the run's own, or 0.")] = None,
    solved_at: Annotated[float | None, typer.Option(help="A reward of at least this counts as solved.")] = None,
    by: Annotated[
        str | None, typer.Option(metavar="KEY", help="A figure for each value of this key of the data.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder for the episodes and results.")] = None,
    as_json: Json = False,
) -> None:
    """Play policies on the same tasks, and report with 95% intervals."""
    from drillyard.core.overrides import parse_assignments
    from drillyard.pipeline.evaluate import evaluate
    from drillyard.runs.files import to_json

    count: Any = int(episodes) if episodes.isdecimal() else episodes
    arguments = parse_assignments(env_args or [])
    output = json_output() if as_json else None
    with stdout_to_stderr():
        found = evaluate(
            env,
            *policies,
            env_args=arguments,
            episodes=count,
            split=split,
            seed=seed,
            temperature=temperature,
            solved_at=solved_at,
            by=by,
            out=out,
        )
    if output:
        print(to_json(found, indent=2), file=output, flush=True)
        return
    terminal = Terminal(stderr=False)
    for result in found["results"]:
        terminal.note("\n".join([policy_line(result), *breakdown_lines(result)]))
    if "difference" in found:
        terminal.note(f"{policies[1]} against {policies[0]}: {gain_text(found['difference'])}")
