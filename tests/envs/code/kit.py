import json
import sys

import pytest

from drillyard.core.episode import Task
from drillyard.envs.code.env import Code

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

DOUBLE = {
    "id": "double",
    "description": "Double a number.",
    "solution": "def double(n):\n    return 2 * n\n",
    "buggy": "def double(n):\n    return n * n\n",
    "tests": [f"assert double({n}) == {2 * n}" for n in (2, 3, 10, 11, 12, 13)],
}


def write(folder, *rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def begin(name, data=None):
    env = Code(data)
    env.opening = env.reset(Task(id=name, data={"named": True}))
    return env


def earned(name, code, data=None):
    env = begin(name, data)
    env.submit(code)
    return sum(env.reward().values())
