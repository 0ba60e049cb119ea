"""`verifiers:NAME` as a function agent, each of whose episodes is played by the worker."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from drillyard.core.episode import Task
from drillyard.core.errors import InputError, RunError, describe
from drillyard.core.overrides import merge
from drillyard.core.textfile import last_printed
from drillyard.core.waiting import waiting_for
from drillyard.envs.configured import EnvFactory
from drillyard.interop.openai.agent import FunctionAgent, reusable_url
from drillyard.interop.trl.inputs import TrlInputs
from drillyard.interop.trl.splits import Tasks, hold_out, row_tasks


def factory(name: str, arguments: Mapping[str, Any], trl: TrlInputs) -> EnvFactory:
    """`arguments` are verifiers' own config of the environment, and `python`, which is the one that has verifiers."""
    config = merge(arguments, {"taskset": {"id": name}}, arguments=True)
    try:
        worker = Worker(str(config.pop("python", sys.executable)))
        with waiting_for(f"verifiers to load {name}"):
            tasks = row_tasks(worker.ask(config=config), "train")
    except (OSError, RunError) as error:
        advice = " Install verifiers 0.4, or give the Python that has it as env_args.python."
        raise InputError(
            f"verifiers could not load {name}: {describe(error).rstrip('.')}."
            + advice * (isinstance(error, OSError) or "No module named 'verifiers" in str(error))
        ) from None
    numbers = {task.id: number for number, task in enumerate(tasks)}

    def play(task: Task, base_url: str) -> dict[str, float] | None:
        with reusable_url(base_url) as url:  # verifiers keeps a client for every URL that it has seen.
            parts = worker.ask(task=numbers[task.id], url=url)
        # From an agent, `solved` would be a verdict and no part of the reward.
        return {"solved_reward" if key == "solved" else key: part for key, part in parts.items()} or None

    whole: Tasks = {"train": tasks, "eval": []}
    return partial(FunctionAgent, play, hold_out(tasks, trl.seed, by_prompt=False) if trl.holds_out else whole)


class Worker:
    """The process of worker.py. It ends when its input does, which is when this object or our own process is gone."""

    def __init__(self, python: str) -> None:
        log = TemporaryFile()  # noqa: SIM115
        command = [python, "-P", str(Path(__file__).with_name("worker.py"))]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
        assert process.stdin is not None
        self._requests, self._numbers, self._lock = process.stdin, count(), threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self._ended: Future[Any] = Future()
        threading.Thread(target=_listen, args=(process, log, self._waiting, self._ended), daemon=True).start()
        weakref.finalize(self, process.stdin.close)

    def ask(self, **request: Any) -> Any:
        with self._lock, suppress(OSError):  # If the process has ended, `_ended` says why.
            answer = self._waiting[number := next(self._numbers)] = Future()
            self._requests.write(json.dumps(request | {"number": number}, default=str).encode() + b"\n")
            self._requests.flush()
        wait([answer, self._ended], return_when=FIRST_COMPLETED)
        if "error" in (said := (answer if answer.done() else self._ended).result()):
            raise RunError(said["error"])
        return said["result"]


def _listen(
    process: subprocess.Popen[bytes], log: IO[bytes], waiting: dict[int, Future[Any]], ended: Future[Any]
) -> None:
    with log:
        for answer in map(json.loads, process.stdout or ()):
            waiting.pop(answer["number"]).set_result(answer)
        ended.set_result({"error": f"its process ended with status {process.wait()}. {last_printed(log)}"})
