"""Handing the cores from one thread's OpenMP team to another's."""

import ctypes
import platform

_SOFTLY = 1


def stop_openmp_threads() -> None:
    """End the threads that run this thread's operations. They start again when it next has one.

    While there are more of them than cores, GNU's OpenMP lets them sleep between operations, and a sampling pass then
    spends as long waking them as computing.
    """
    if platform.system() == "Linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFTLY)
