import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from fedad.audit.dependence import correlation, distances, interval


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_distances_are_euclidean_far_from_the_origin_too():
    samples = noise(0, 6, 3, 5) + 1e4
    flat = samples.flatten(1).double()
    assert distances(samples) == pytest.approx(cdist(flat, flat), abs=1e-6)


def test_it_equals_the_u_statistic_in_its_expanded_form():
    first = noise(1, 9, 2)
    a, b = distances(first), distances(first.square() + noise(2, 9, 2))

    def covariance(a, b, n=9):
        return (
            (a * b).sum() / (n * (n - 3))
            - 2 * a.sum(1) @ b.sum(1) / (n * (n - 2) * (n - 3))
            + a.sum() * b.sum() / (n * (n - 1) * (n - 2) * (n - 3))
        )

    expected = covariance(a, b) / np.sqrt(covariance(a, a) * covariance(b, b))
    assert correlation(a, b) == pytest.approx(expected)


def test_few_independent_samples_of_many_dimensions_score_zero():
    pairs = [[distances(noise(2 * i + j, 20, 2000)) for j in range(2)] for i in range(30)]
    assert abs(np.mean([correlation(a, b) for a, b in pairs])) < 0.04
    reaches = [interval(a, b, np.arange(20)) for a, b in pairs]
    assert sum(low < 0 < high for low, high in reaches) >= 27


def test_extremes():
    samples = noise(0, 10, 50)
    apart = distances(samples)
    assert correlation(apart, distances(3 * samples + 1)) == pytest.approx(1)
    assert correlation(apart, distances(0 * samples)) == 0
    assert np.isnan(correlation(apart[:3, :3], apart[:3, :3]))
    assert interval(apart, apart, np.arange(10) % 4) is None
