"""The store of class Gaussians in each of its forms, and aligning a head on it."""

import pytest
import torch
from torch.testing import assert_close

from avalanche_realistic.models.heads import LinearHead
from avalanche_realistic.plugins.addons.alignment import ageing_factors, align_head, normalised
from avalanche_realistic.state.gaussians import ClassGaussians, covariance_sizes, gaussian_bytes


def correlated(count, width):
    return torch.randn(count, width).double() @ torch.randn(width, width).double() / width**0.5


def fitted(features, covariance="full", labels=None):
    gaussians = ClassGaussians(features.shape[1], covariance=covariance).double()
    labels = torch.zeros(len(features), dtype=torch.long) if labels is None else labels
    gaussians.add(features, labels)
    gaussians.settle()
    return gaussians


@pytest.mark.parametrize("rank", [1, 3, 8, 50])
def test_a_low_rank_covariance_has_the_leading_directions_and_the_exact_variances(rank):
    features = correlated(40, 8)
    exact, found = features.T.cov(), fitted(features, rank).covariance(0)
    _, singular, axes = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    leading = axes[:rank].T @ (singular[:rank] ** 2 / 39).diag() @ axes[:rank]
    assert_close(found, leading + (exact.diagonal() - leading.diagonal() + 1e-4).diag())


@pytest.mark.parametrize("covariance", ["full", "diagonal", 2])
def test_draws_have_the_stored_covariance(covariance):
    gaussians = fitted(correlated(40, 6), covariance, torch.arange(40) % 2)
    for row, drawn in enumerate(gaussians.deviations(40_000, torch.Generator().manual_seed(0))):
        assert_close(drawn.T @ drawn / len(drawn), gaussians.covariance(row), atol=0.06, rtol=0.03)


def test_draws_wider_than_a_band_equal_the_plain_product():
    gaussians = fitted(correlated(20, 600))
    (drawn,) = gaussians.deviations(3, torch.Generator().manual_seed(0))
    noise = torch.randn(3, 600, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert_close(drawn, noise @ torch.linalg.cholesky(gaussians.covariance(0)).T)


@pytest.mark.parametrize("width", [1, 2, 7, 8, 768])
def test_the_forms_rise_in_size(width):
    sizes = [gaussian_bytes(width, form) for form in covariance_sizes(width)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("covariance", ["packed", -1, 1.5, True])
def test_an_unknown_form_is_refused(covariance):
    with pytest.raises(ValueError, match="covariance"):
        ClassGaussians(4, covariance=covariance)


def test_a_forgotten_class_is_replaced_by_its_next_samples():
    gaussians, later = fitted(correlated(9, 4)), correlated(9, 4) + 5
    gaussians.forget([0])
    gaussians.add(later, torch.zeros(9, dtype=torch.long))
    gaussians.settle()
    assert_close(gaussians.state_dict(), fitted(later).state_dict())


def test_ageing_goes_by_the_latest_task_of_a_class():
    assert ageing_factors([7, 1, 3], [[7, 3], [1], [3], [9]]) == pytest.approx([0.925, 0.95, 0.975])


def test_normalised_logits_by_hand_and_at_any_scale():
    scores, membership = torch.tensor([[3.0, 4.0, 1.0]]), torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    for scale in (1, 50):  # the tasks' norms are 5 and 1
        assert_close(normalised(scale * scores, membership), scores / 0.3)


@pytest.mark.parametrize("covariance", ["full", "diagonal", 1])
def test_alignment_teaches_a_head_all_classes_and_leaves_the_rest_alone(covariance):
    labels = torch.tensor([4, 0, 2]).repeat(20)
    features = 6 * torch.eye(5).double()[labels] + torch.randn(60, 5) / 2
    gaussians, head = fitted(features, covariance, labels), LinearHead(5).double()
    head.start_task([4])
    head.start_task([0, 2])
    stored, generator = gaussians.triangles.clone(), torch.get_rng_state()
    align_head(head, gaussians, [[4], [0, 2]], epochs=5, lr=0.05, draws=32)
    assert head(features).argmax(1).equal(labels)
    assert gaussians.triangles.equal(stored) and torch.get_rng_state().equal(generator)
