import numpy as np
import pytest
from PIL import Image

from fedad.config import identity, load
from fedad.data.imaging.intensity import is_negative
from fedad.errors import ConfigError

INVERT = "preprocess.invert_negatives=true"


def chest(height=64, width=64, shift=0.0):
    """A synthetic 12-bit radiograph: two dark lungs in a bright body."""
    down, across = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    lungs = ((down - 0.42) / 0.3) ** 2 + ((abs(across - 0.5 - shift) - 0.22) / 0.14) ** 2 < 1
    noise = np.random.default_rng(0).integers(0, 200, lungs.shape)
    return (np.where(lungs, 800, 3000) + noise).astype(np.uint16)


@pytest.mark.parametrize("colour", ["false", "true"])
@pytest.mark.parametrize("picture", [chest(), chest(90, 60, 0.08), chest(50, 80, -0.08)])
def test_a_negative_gives_the_pixels_of_its_positive(tmp_path, decode, picture, colour):
    positive, negative = tmp_path / "positive.png", tmp_path / "negative.png"
    Image.fromarray(picture).save(positive)
    Image.fromarray(4095 - picture).save(negative)
    colour = f"preprocess.colour={colour}"
    expected = decode(positive, colour)
    assert np.abs(decode(negative, colour) - expected).mean() > 0.3
    np.testing.assert_array_equal(decode(positive, colour, INVERT), expected)
    np.testing.assert_allclose(decode(negative, colour, INVERT), expected, atol=1e-3)


def test_padding_is_not_taken_for_dark_lungs():
    negative = -chest().astype(np.float32)
    negative[:28] = np.nan
    assert is_negative(negative)
    assert not is_negative(-negative)


def test_a_picture_too_small_to_judge_is_kept():
    assert not is_negative(np.eye(2, dtype=np.float32))


def test_volumes_and_ct_windows_are_refused(refusal, nifti, ball):
    assert "it is a volume" in refusal(nifti(ball(np.eye(4), (16, 16, 16))), INVERT)
    with pytest.raises(ConfigError, match="chest radiographs"):
        load([INVERT, "preprocess.window=lung"])


def test_the_default_changes_no_cache_key():
    assert "invert_negatives" not in identity(load([]).preprocess)
