import pytest
import torch
from torch.testing import assert_close

from avalanche_realistic.state.subspace import Subspace, rising_threshold


def free_projector(space):
    return space.free_part(torch.eye(len(space.basis), dtype=torch.float64))


def inputs(size, count):
    return torch.randn(size, size).double() @ (
        0.6 ** torch.arange(size)[:, None] * torch.randn(size, count)
    )


@pytest.mark.parametrize("count", [7, 40])
@pytest.mark.parametrize("seed", range(4))
def test_both_forms_protect_the_fewest_directions_that_a_plain_svd_asks_for(count, seed):
    torch.manual_seed(seed)
    torch.set_default_dtype(torch.float64)
    try:
        plain, compact, basis = Subspace(16), Subspace(16, compact=True), torch.zeros(16, 0)
        for _ in range(7):
            columns = inputs(16, count)
            for vector in torch.linalg.svd(columns - basis @ basis.T @ columns).U.T:
                if (basis.T @ columns).square().sum() >= 0.98 * columns.square().sum():
                    break
                basis = torch.cat([basis, vector[:, None]], dim=1)
            for space in (plain, compact):
                for _ in range(2):  # repeating an update adds nothing
                    space.cover(columns, 0.98)
                    assert space.rank == basis.shape[1]
                assert_close(free_projector(space), torch.eye(16) - basis @ basis.T)
                assert_close(space.basis.T @ space.basis, torch.eye(space.basis.shape[1]))
            assert compact.basis.shape[1] <= 8
        assert compact.holds_free
        for space in (plain, compact):
            space.widen(20)
        assert_close(free_projector(compact), free_projector(plain))
        assert_close(free_projector(plain)[16:, 16:], torch.eye(20))
        assert not compact.holds_free
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_threshold_of_one_stores_no_noise():
    space, columns = Subspace(20), torch.randn(20, 3) @ torch.randn(3, 50)
    for _ in range(2):
        space.cover(columns, 1.0)
    space.cover(torch.zeros(20, 5), 1.0)
    assert space.rank == 3


@pytest.mark.parametrize(("threshold", "rank"), [(0.3, 1), (0.6, 1), (0.85, 2), (0.95, 3)])
def test_infloras_first_task_stops_one_short(threshold, rank):
    space = Subspace(4)
    space.cover(torch.diag(torch.tensor([0.5, 0.3, 0.1, 0.1]).sqrt()), threshold, one_short=True)
    assert space.rank == rank


def test_the_threshold_rises_to_its_horizon_and_stays():
    assert [rising_threshold(0.9, t, 4) for t in (0, 2, 3, 9)] == pytest.approx(
        [0.9, 0.95, 0.975, 0.975]
    )
    assert rising_threshold(0.9, 9, None) == 0.9
