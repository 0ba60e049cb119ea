import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from drillyard.core.errors import InputError
from drillyard.report.terminal import Terminal


def command(
    run: Annotated[str, typer.Argument(help="A run folder, an export, or a model's name or folder.")],
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in DRILLYARD_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    log: Annotated[str | None, typer.Option(help="Add each conversation to this file, as `calls` reads it.")] = None,
) -> None:
    """Serve a model under /v1, to any OpenAI client. If DRILLYARD_TOKEN is set, it is the API key."""
    from drillyard.core.textfile import user_path
    from drillyard.interop.openai.server import create_app
    from drillyard.interop.openenv.address import TOKEN_VARIABLE, is_loopback, token
    from drillyard.interop.openenv.server.app import create_server, listen

    if not (is_loopback(host) or token()):
        raise InputError(f"Anyone who can reach {host} could use the model. Set {TOKEN_VARIABLE} to a key first.")
    terminal = Terminal()
    with (
        listen(host, port) as listener,
        _open_log(user_path(log)) if log else nullcontext() as lines,
        suppress(KeyboardInterrupt),
    ):
        from drillyard.pipeline.host import Hosted
        from drillyard.pipeline.policies import agent_for

        agent, _ = agent_for(run, terminal)
        hosted = Hosted(agent.policy(), lines)
        app = create_app(user_path(run).resolve().name, hosted.answer, token=token(), loopback=is_loopback(host))
        shown = f"[{host}]" if ":" in host else host
        terminal.note(f"Hosting {run} at http://{shown}:{listener.getsockname()[1]}/v1. Ctrl-C stops it.")
        create_server(app).run([listener])


def _open_log(path: Path) -> BinaryIO:
    """To add to. A new file is for its owner alone, since it holds what the clients said."""
    try:
        return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise InputError(f"Cannot write the log {path}: {error.strerror}.") from None
