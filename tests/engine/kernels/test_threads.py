import platform

import psutil
import pytest
import torch

from drillyard.engine.kernels.threads import stop_openmp_threads
from tests.tiny import torch_threads


@pytest.mark.skipif(platform.system() != "Linux", reason="only GNU's OpenMP needs it")
def test_a_dismissed_team_is_gone_and_comes_back_for_the_next_operation():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    with torch_threads(3):
        stop_openmp_threads()
        assert torch.ones(10**6).sum() == 10**6
        before = threads()
        stop_openmp_threads()
        assert torch.ones(10**6).sum() == 10**6 and len(threads() - before) >= 2
