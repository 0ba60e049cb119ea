from drillyard.cli.findings import conclude
from drillyard.cli.options import Json, json_output


def command(as_json: Json = False) -> None:
    """Say what works on this machine, and how fast. Exit 1 if something is wrong."""
    output = json_output() if as_json else None
    from drillyard.pipeline.doctor import examine

    conclude(list(examine()), output)
