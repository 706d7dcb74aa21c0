import msgspec
import pytest
import torch
from torch.testing import assert_close

from fedad.config.schema import Augment
from fedad.training.augment import Augmenter

STILL = Augment(enabled=True, flip=0, rotate=0, shift=0, zoom=0, noise=0)


def augment(images, **settings):
    generator = torch.Generator().manual_seed(0)
    return Augmenter(msgspec.structs.replace(STILL, **settings), images.shape[2:], generator)(
        images
    )


@pytest.mark.parametrize(("sides", "left_right"), [((8, 8), 3), ((5, 7, 6), 2)])
def test_a_flip_swaps_left_and_right_only(sides, left_right):
    images = torch.rand(3, 1, *sides, generator=torch.Generator().manual_seed(1))
    assert_close(augment(images), images, atol=1e-5, rtol=0)
    assert_close(augment(images, flip=1), images.flip(left_right), atol=1e-5, rtol=0)


@pytest.mark.parametrize("sides", [(41, 41), (31, 45, 31)])
def test_rotation_keeps_true_proportions(sides):
    axes = torch.meshgrid(*(torch.arange(n) - n // 2 for n in sides), indexing="ij")
    ball = torch.exp(-sum(axis**2 for axis in axes) / 50).expand(6, 1, *sides)
    assert_close(augment(ball, rotate=180), ball, atol=0.03, rtol=0)


@pytest.mark.parametrize("sides", [(8, 5), (5, 7, 6)])
def test_the_grid_is_pytorchs(sides):
    affine = torch.randn(3, len(sides), len(sides) + 1)
    grid = Augmenter(STILL, sides, torch.Generator())._grid(affine[..., :-1], affine[..., -1:])
    assert_close(grid, torch.nn.functional.affine_grid(affine, [3, 1, *sides], align_corners=False))


def test_each_image_moves_on_its_own_within_the_limits():
    images = torch.zeros(64, 1, 101, 101)
    images[:, :, 49:52, 89:92] = 1

    def spots(**settings):
        moved = augment(images, **settings).flatten(1).argmax(1)
        return moved // 101 - 50, moved % 101 - 90

    down, _ = spots(rotate=30)  # 40 pixels from the centre
    assert -22 <= down.min() < -14 and 14 < down.max() <= 22
    down, right = spots(shift=0.05)
    assert 3 <= down.abs().max() <= 6 and 3 <= right.abs().max() <= 6
    assert (augment(images, noise=0.1) - images).std() == pytest.approx(0.1, rel=0.02)
