from pathlib import Path
from typing import Annotated, Literal

import typer

from drillyard.report.terminal import Terminal


def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Whole weights, in place of a PEFT adapter.")] = False,
    gguf: Annotated[
        bool, typer.Option("--gguf", help="Also write model.gguf and a Modelfile. Implies --merge.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None, typer.Option(help="Of merged weights. Default: as trained.")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint by held-out reward, not the last.")] = False,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Upload to this Hub repository.")] = None,
) -> None:
    """Write the trained model, its tokenizer and a model card, for stock transformers and peft."""
    from drillyard.pipeline.export import push as hub
    from drillyard.pipeline.export.folder import export_run, exported_files
    from drillyard.runs.folder import RunFolder

    folder, terminal = RunFolder(run), Terminal(stderr=False)
    folder.checkpoint(best=best)
    repo = hub.prepare_repo(push) if push is not None else None
    export_run(folder, out, merge=merge, dtype=dtype, best=best, gguf=gguf)
    terminal.note(f"Exported to {out}")
    if repo:
        hub.push(out, exported_files(out), repo)
        terminal.note(f"Pushed to {repo}")
