import pytest

from drillyard.training.advantages import advantages


def test_an_excluded_episode_counts_in_no_statistic():
    assert advantages([[-1, -0.5, None, -1.5]], "none") == [[0, 0.5, None, -0.5]]
    assert advantages([[-1, -0.5, None, -1.5]], "group")[0] == pytest.approx([0, 1, None, -1], abs=1e-3)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_flat_groups_have_advantages_of_exactly_zero(scale):
    groups = [[1, 1, 1], [0, 0, 0], [0.1, 0.1, 0.1], [0.1 + 0.2, 0.3, 0.3]]
    assert advantages(groups, scale) == [[0.0] * 3] * 4
    assert advantages([[None, None], [None, 5.0]], scale) == [[None, None], [None, 0.0]]


def test_batch_scaling_keeps_the_groups_relative_sizes():
    small, large = advantages([[0, 1], [0, 4]], "batch")
    assert large == pytest.approx([4 * value for value in small])
    assert small[1] == pytest.approx(0.5 / 1.893, abs=1e-3)
