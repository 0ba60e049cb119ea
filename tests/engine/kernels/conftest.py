import pytest

from drillyard.engine.kernels.build import library_path
from drillyard.engine.kernels.cpu import checked_kernels
from drillyard.engine.kernels.library import usable_instructions


@pytest.fixture(params=usable_instructions())
def native(request):
    """The C kernels, for each instruction set that this processor has. Installing the package builds them."""
    kernels = checked_kernels(library_path(request.param))
    assert kernels.batch_invariant
    return kernels
