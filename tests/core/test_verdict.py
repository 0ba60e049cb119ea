import math

import numpy as np
import pytest

from drillyard.core.errors import RunError
from drillyard.core.verdict import as_solved


@pytest.mark.parametrize("kind", [bool, int, float, np.bool_, np.float32, np.array])
def test_truth_is_read_in_any_type_of_number(kind):
    assert (as_solved(kind(1)), as_solved(kind(0))) == (True, False)


@pytest.mark.parametrize(
    "value", [math.nan, math.inf, 0.5, -1, 10**400, "False", "1", np.str_("0"), "", None, [False], np.zeros(2), print]
)
def test_nothing_else_passes_for_it(value):
    with pytest.raises(RunError, match="not true or false"):
        as_solved(value)
