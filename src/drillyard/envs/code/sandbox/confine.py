"""What the kernel is asked to enforce: a seccomp allow-list, Landlock rules for files, and resource limits."""

import ctypes
import errno
import math
import os
import resource
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

MEMORY_BYTES = 512 << 20
FILE_BYTES = 4 << 20

# For each machine: its column in the tables below, and its AUDIT_ARCH value.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

Syscalls = dict[str, tuple[int, int | None]]

ALLOWED: Syscalls = {
    "read": (0, 63),
    "write": (1, 64),
    "close": (3, 57),
    "fstat": (5, 80),
    "lseek": (8, 62),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "munmap": (11, 215),
    "brk": (12, 214),
    "rt_sigaction": (13, 134),
    "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139),
    "pread64": (17, 67),
    "mremap": (25, 216),
    "getpid": (39, 172),
    "exit": (60, 93),
    "getcwd": (79, 17),
    "gettimeofday": (96, 169),
    "gettid": (186, 178),
    "clock_gettime": (228, 113),
    "exit_group": (231, 94),
    "getrandom": (318, 278),
}
ALLOWED_UNDER_LANDLOCK: Syscalls = {
    "open": (2, None),
    "stat": (4, None),
    "lstat": (6, None),
    "unlink": (87, None),
    "getdents64": (217, 61),
    "openat": (257, 56),
    "newfstatat": (262, 79),
    "unlinkat": (263, 35),
}
# These succeed at once. A process that cannot wait is always stopped by its CPU limit, never by a clock.
SKIPPED: Syscalls = {"nanosleep": (35, 101), "futex": (202, 98), "clock_nanosleep": (230, 115)}
# Allowed up to F_GETFL, which leaves out locks, leases and signals.
FCNTL: Syscalls = {"fcntl": (72, 25)}

_LOAD, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x15, 0x25, 0x06
_KILL, _ERRNO, _ALLOW = 0x80000000, 0x00050000, 0x7FFF0000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 4, 22, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _READ, _LIST, _REMOVE, _CREATE, _TRUNCATE = (1 << bit for bit in (1, 2, 3, 5, 8, 14))
_EVERY_RIGHT = (1 << 15) - 1

_libc = ctypes.CDLL(None, use_errno=True)


class Confinement:
    """Prepared once by the server, and entered by each child. Without Landlock, no file can be opened at all."""

    def __init__(self, folder: Path, landlock: bool) -> None:
        machine = os.uname().machine
        if sys.platform != "linux" or machine not in _MACHINES or sys.maxsize < 1 << 32:
            raise OSError("it needs 64-bit Linux on x86-64 or arm64")
        self.ruleset = _ruleset(folder) if landlock else None
        self._filter = seccomp_filter(machine, files=self.ruleset is not None)

    def enter(self) -> None:
        _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if self.ruleset is not None:
            _call("syscall", _RESTRICT_SELF, self.ruleset, 0)
            os.close(self.ruleset)
        program = ctypes.create_string_buffer(self._filter)
        header = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(program))
        _call("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)


def limit(seconds: float) -> None:
    """The timer ends the process on time. Code that ignores its signal is killed by the hard limit soon after."""
    for name, most in (
        (resource.RLIMIT_CPU, math.floor(seconds) + 1),
        (resource.RLIMIT_FSIZE, FILE_BYTES),
        (resource.RLIMIT_NOFILE, 32),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(name, (most, most))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for number in (signal.SIGPROF, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def seccomp_filter(machine: str, files: bool) -> bytes:
    """Classic BPF over `seccomp_data`: the call's number is at offset 0, the ABI at 4, the second argument at 24."""
    column, abi = _MACHINES[machine]
    refuse = _ERRNO | errno.EACCES
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, abi), (_RETURN, 0, 0, _KILL), (_LOAD, 0, 0, 0)]
    for calls, verdict in (
        (ALLOWED | (ALLOWED_UNDER_LANDLOCK if files else {}), [(_RETURN, 0, 0, _ALLOW)]),
        (SKIPPED, [(_RETURN, 0, 0, _ERRNO)]),
        (FCNTL, [(_LOAD, 0, 0, 24), (_IF_ABOVE, 1, 0, 3), (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, refuse)]),
    ):
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                steps += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, refuse)])


def _ruleset(folder: Path) -> int | None:
    """Read the standard library, and keep plain files in `folder`. Before version 3, Landlock lets O_TRUNC through."""
    try:
        if _call("syscall", _CREATE_RULESET, 0, 0, 1) < 3:
            return None
    except OSError:
        return None
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", _EVERY_RIGHT), 8, 0)
    rules = {folder: _READ | _LIST | _WRITE | _CREATE | _REMOVE | _TRUNCATE}
    for library in filter(Path.is_dir, map(Path, sys.path)):
        rules[library] = _LIST
        # Installed packages stay unreadable: the built-in tasks' answers are among them.
        rules |= {entry: _READ for entry in library.iterdir() if not entry.name.endswith("-packages")}
    for path, rights in rules.items():
        with suppress(FileNotFoundError, PermissionError):
            handle = os.open(path, os.O_PATH)
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    return ruleset


def _call(function: str, *arguments: int | bytes) -> int:
    result: int = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(f"the kernel refused {function}({arguments[0]!r}): {os.strerror(ctypes.get_errno())}")
    return result
