import os
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Annotated

import typer

from drillyard.cli.options import EnvArgs, EnvName
from drillyard.core.episode import Task
from drillyard.core.errors import InputError, RunError
from drillyard.core.seeds import derive
from drillyard.report.terminal import Terminal

if TYPE_CHECKING:
    from drillyard.interop.sources import Source

_STDIN = 0
_INTERRUPTED = 130


def command(
    env: EnvName,
    env_args: EnvArgs = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P", help="oracle, novice, random, a model, a run or a URL. Default: you.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Fixes the task and the policy's choices. Default: a new one.")
    ] = None,
) -> None:
    """Play one episode yourself, or watch a policy play it."""
    from drillyard.cli.play.human import HumanPolicy, read_line
    from drillyard.cli.play.transcript import Transcript
    from drillyard.pipeline.policies import check_policy, open_env, rollout_for
    from drillyard.rollout.loop import Rollout

    screen, notes = Terminal(stderr=False), Terminal()
    source, own = open_env(env, env_args)
    seed = Random().randrange(1_000_000) if seed is None else seed
    task = _choose_task(source, seed)
    typing = policy is None and os.isatty(_STDIN)

    def ask(prompt: str) -> str | None:
        if typing:
            notes.console.print(prompt, end="", style="cyan")
        line = read_line(_STDIN)
        if typing and line is None:
            notes.note("")
        return line

    if policy is None:
        person = HumanPolicy(ask=ask, object_to=partial(notes.note, style="yellow"))
        rollout = Rollout(make_env=source.make_env, policy=person)
    else:
        check_policy(policy, source)
        rollout = rollout_for(policy, source, notes, like=own)
    # What is typed is on the screen already.
    transcript = Transcript(rollout.policy, screen, echo=not (typing and os.isatty(1)), instruct=policy is None)
    screen.note(f"Task {task.id} (--seed {seed})", style="dim")
    try:
        [episode] = replace(rollout, policy=transcript).episodes([(task, derive(seed, "player"))])
    except KeyboardInterrupt:
        notes.note("\nStopped.")
        raise typer.Exit(_INTERRUPTED) from None
    transcript.end(episode)
    if episode.score is None:
        raise RunError(f"Task {task.id} has no score: {episode.error}")


def _choose_task(source: "Source", seed: int) -> Task:
    """A held-out task, or a training task where the environment holds none out."""
    try:
        tasks = source.tasks("eval")
    except InputError as error:
        tasks = source.tasks("train")
        Terminal().note(f"{error} Playing a training task.")
    return Random(derive(seed, "task")).choice(tasks)
