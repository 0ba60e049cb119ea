"""`drillyard serve` as a user runs it, and as the Dockerfile does."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from drillyard.interop.sources import BUILT_IN
from tests.cli.kit import ROOT, drillyard, environment
from tests.interop.openenv.kit import serve

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_the_images_command_serves_until_it_is_stopped():
    command = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    variables = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        SERVE="wordle -e guesses=1 --host 127.0.0.1 --port 0 --max-sessions 3",
        DRILLYARD_TOKEN="sesame",
    )
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                assert http.get("/").json()["limits"]["sessions"] == 3 and http.post("/reset").status_code == 401
                http.headers["Authorization"] = "Bearer sesame"
                http.post("/reset")
                assert http.post("/step", json={"action": {"message": "[crane]"}}).json()["done"]
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM and process.stderr.read() == ""
        finally:
            process.kill()


def test_the_images_few_packages_are_enough_for_every_built_in():
    wanted, installed = re.search(r'SERVING="(.*)"', DOCKERFILE)[1].split(), {"drillyard"}
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in installed:
            installed.add(name)
            needs = map(Requirement, requires(name) or ())
            wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    absent = [
        module
        for module, owners in packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
    ]
    assert "torch" in absent
    modules = [
        "drillyard.cli.main",
        "drillyard.core.overrides",
        "drillyard.interop.sources",
        "drillyard.interop.openenv.server.app",
        "drillyard.interop.openenv.address",
    ]
    modules += [name.partition(":")[0] for name in BUILT_IN.values()]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("env", "said"), [("ops", "Give another --host or --port"), (None, "is served already")])
def test_a_taken_port_or_a_url_is_one_clear_message(env, said):
    with serve() as host:
        done = drillyard("serve", env or host.url, "--port", host.port)
    assert done.returncode == 2 and said in " ".join(done.stderr.split()) and "Traceback" not in done.stderr
