"""Every attempt here has a bound of its own, and is aimed at a file or a listener that the test made."""

import json
import os
import re
import socket
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.core.errors import InputError
from drillyard.envs.code.env import Code
from drillyard.envs.code.sandbox import confine, pool
from drillyard.envs.code.sandbox.values import decode, encode
from tests.envs.code.kit import linux_only

pytestmark = linux_only


@pytest.fixture(scope="module", params=["landlock", "seccomp"])
def sandbox(request):
    box = pool.Sandbox(request.param)
    yield box
    box.close()


@pytest.fixture(scope="module")
def unconfined():
    box = pool.Sandbox("off")
    yield box
    box.close()


def attempt(sandbox, body, argument=None, seconds=2.0):
    """The outcome, or the limit that stopped it. The job after it must work."""
    code = "import os, socket, sys, time\ndef f(x):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    run = sandbox.run("answer", seconds, code=code, function="f", calls=[encode([[argument], {}])])
    after = sandbox.run("answer", 2.0, code="f = lambda: 7", function="f", calls=[encode([[], {}])])
    assert after.lines[1:] == ['["returned",7]']
    return run.stopped or decode(run.lines[-1])[:2]


REFUSED = ["raised", "PermissionError"]
ON_A_FILE = [
    "open(x).read()",
    "open(x, 'a').write('!')",
    "open(x + '.new', 'w')",
    "os.open(x, os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(x, 0)",
    "os.chmod(x, 0o777)",
    "os.utime(x, (0, 0))",
    "os.rename(x, x + '.moved')",
    "os.remove(x)",
    "os.symlink(x, 'link')",
    "os.listdir(os.path.dirname(x))",
]


@pytest.mark.parametrize("body", ON_A_FILE)
def test_a_file_outside_is_out_of_reach(sandbox, unconfined, tmp_path, body):
    file = tmp_path / "outside"
    file.write_text("mine")
    before = file.stat()
    assert attempt(sandbox, body, str(file)) == REFUSED
    assert (file.stat().st_ctime_ns, file.read_text(), [*tmp_path.iterdir()]) == (before.st_ctime_ns, "mine", [file])
    assert attempt(unconfined, body, str(file)) == ["returned", None]


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_no_socket_reaches_a_listener(sandbox, unconfined, tmp_path_factory, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path_factory.mktemp("s") / "s"))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        hear = (lambda: listener.accept()[0].close()) if kind == socket.SOCK_STREAM else lambda: listener.recv(9)
        body = f"s = socket.socket({family:d}, {kind:d}); s.settimeout(2); s.connect(x); s.send(b'hi')"
        assert attempt(sandbox, body, listener.getsockname()) == REFUSED
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            hear()
        attempt(unconfined, body, listener.getsockname())
        listener.settimeout(5)
        hear()


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("for _ in range(8): os.fork() or os._exit(0)", REFUSED),
        ("os.execv(sys.executable, [sys.executable, '-V'])", REFUSED),
        ("os.kill(os.getpid(), 0)", REFUSED),
        ("import threading; threading.Thread().start()", ["raised", "RuntimeError"]),
        ("return len(bytes(1 << 30))", ["raised", "MemoryError"]),
        ("while time.process_time() < 5: pass", "ran out of time"),
        ("for _ in range(100_000): print('x' * 100)\nwhile time.process_time() < 5: print()", "ran out of time"),
        ("return 'x' * (5 << 20)", "wrote too much"),
        ("t = time.monotonic(); time.sleep(9); return time.monotonic() - t < 9", ["returned", True]),
        ("import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire(timeout=99)", "ran out of time"),
        ("return dict(os.environ)", ["returned", {}]),
    ],
)
def test_limits(sandbox, body, result):
    assert attempt(sandbox, body, seconds=0.15 if result == "ran out of time" else 2.0) == result


def test_ignoring_the_timer_does_not_help(sandbox):
    code = "import signal, time\nsignal.signal(signal.SIGPROF, signal.SIG_IGN)\nwhile time.process_time() < 5: pass"
    run = sandbox.run("answer", 0.1, code=code, function="f", calls=[])
    assert run.stopped == "ran out of time" and run.seconds < 2


def test_its_own_folder_is_small_and_is_emptied():
    sandbox = pool.shared_sandbox(True)
    if not sandbox.files:
        pytest.skip("this kernel lacks Landlock 3")
    assert attempt(sandbox, "open('a', 'w').write('hi'); return open('a').read()") == ["returned", "hi"]
    assert attempt(sandbox, "return os.listdir()") == ["returned", []]
    assert attempt(sandbox, "open('a', 'wb').write(bytes(5 << 20))") == "wrote too much"
    assert attempt(sandbox, "for n in range(40): open(str(n), 'w').close()") == "wrote too much"
    assert attempt(sandbox, "import colorsys; return colorsys.ONE_THIRD") == ["returned", 1 / 3]


def test_a_sandbox_that_confines_nothing_fails_its_self_test(monkeypatch):
    monkeypatch.setattr(pool, "_START", pool._START.replace("serve(sys.argv[2])", "serve('off')"))
    with pytest.raises(InputError, match=r"failed its self-test.*read a file.*sandbox=false"):
        pool.Sandbox("landlock")


def test_another_system_is_refused_and_needs_the_explicit_setting(monkeypatch, caplog):
    monkeypatch.setattr(pool, "_START", pool._START.replace("sys.path.pop()", "sys.path.pop(); sys.platform = 'aix'"))
    with pytest.raises(InputError, match=r"needs 64-bit Linux.*sandbox=false"):
        pool.Sandbox("landlock")
    pool.shared_sandbox.__wrapped__(False).close()
    assert "The sandbox is off" in caplog.text
    with pytest.raises(InputError, match="true or false"):
        Code(sandbox="no")


@pytest.mark.parametrize(("column", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_system_call_numbers_are_the_kernels(column, header):
    if not (path := Path("/usr/include") / header).exists():
        pytest.skip("the kernel's headers are not installed")
    numbers = {name: int(n) for name, n in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())}
    numbers.setdefault("newfstatat", numbers.get("fstatat"))
    calls = confine.ALLOWED | confine.ALLOWED_UNDER_LANDLOCK | confine.SKIPPED | confine.FCNTL
    assert {name: pair[column] for name, pair in calls.items()} == {name: numbers.get(name) for name in calls}


def test_nothing_of_the_callers_is_open_in_the_sandbox(sandbox):
    body = """
        import contextlib
        found = []
        for n in range(3, 256):
            with contextlib.suppress(OSError):
                found.append(os.get_inheritable(n))
        return found
    """
    assert len(attempt(sandbox, body)[1]) == 1  # The file that takes its results.
    assert os.getpid() != attempt(sandbox, "return os.getpid()")[1]


KEYS = st.none() | st.booleans() | st.integers() | st.text('a\n"é\ud800') | st.binary() | st.fractions()
VALUES = st.recursive(
    KEYS | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.sets(KEYS) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(VALUES)
def test_plain_values_cross_unchanged(value):
    text = encode(value)
    json.loads(text)
    assert "\n" not in text and decode(text) == value and type(decode(text)) is type(value)
