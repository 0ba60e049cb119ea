import gc
import inspect
from contextlib import suppress
from typing import Annotated

import typer

from drillyard.cli.options import EnvArgs, EnvName
from drillyard.core.errors import InputError
from drillyard.report.terminal import Terminal


def command(
    env: EnvName,
    env_args: EnvArgs = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    max_sessions: Annotated[int, typer.Option(min=1, help="Clients beyond this are told to wait.")] = 512,
    idle_seconds: Annotated[int, typer.Option(min=1, help="A session that is silent this long is closed.")] = 1800,
) -> None:
    """Serve an environment over the OpenEnv protocol. If DRILLYARD_TOKEN is set, clients must send it."""
    from drillyard.core.overrides import env_arguments
    from drillyard.interop.openenv.address import TOKEN_VARIABLE, is_loopback, token
    from drillyard.interop.openenv.server.app import create_app, create_server, listen
    from drillyard.interop.openenv.server.catalogue import Catalogue
    from drillyard.interop.openenv.server.sessions import SessionPool
    from drillyard.interop.sources import VERIFIERS, Source, class_of

    if "://" in env:
        raise InputError(f"{env} is served already. Give a built-in's name, file.py:Name or package.module:Name.")
    if env.startswith(VERIFIERS) or inspect.isfunction(class_of(env)):
        raise InputError(f"{env} is an agent with a loop of its own, so it cannot be served as an environment.")
    source = Source(env, env_arguments(env_args))
    source.tasks("train")  # Bad data is refused now, and not at the first reset.
    catalogue = Catalogue(source.name, source.make_env, source.probe, source.tasks)
    pool = SessionPool(catalogue, max_sessions, idle_seconds)
    server = create_server(create_app(pool, token(), loopback=is_loopback(host)))
    terminal = Terminal()
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        if not (is_loopback(host) or token()):
            terminal.warn_once(host, f"Anyone who can reach this port can play. Set {TOKEN_VARIABLE} to prevent that.")
        shown = f"[{host}]" if ":" in host else host
        terminal.note(f"Serving {source.name} at http://{shown}:{listener.getsockname()[1]}. Ctrl-C stops it.")
        # With many sessions in flight, the default collects garbage every few steps and finds little.
        gc.freeze()
        gc.set_threshold(50_000)
        server.run([listener])
