import pytest
import torch

from fedad.models.heads import Pieces


def test_pieces_measure_the_way_from_zero_in_each_interval():
    encoded = Pieces(6)(torch.tensor([[1.5, -4.0], [0.0, -0.25]]))
    assert encoded.tolist() == [
        [0, 0, 0, 1, 0.5, 0, -2, -1, -1, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 0, 0, -0.25, 0, 0, 0],
    ]


@pytest.mark.parametrize("count", [2, 3, 7, 100])
def test_pieces_lose_nothing(count):
    values = 5 * torch.randn(50, 4, generator=torch.Generator().manual_seed(count))
    pieces = Pieces(count)
    torch.testing.assert_close(pieces(values).view(50, 4, count).sum(2) * pieces.width, values)
