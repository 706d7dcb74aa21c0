import nibabel
import numpy as np
import pytest

from fedad.config import load
from fedad.config.preprocess import ImageSettings
from fedad.data.decode import load_pixels
from fedad.errors import DataError


@pytest.fixture
def decode(tmp_path):
    """One image's row, as float32, by the path that training takes."""

    def decode(path, *overrides):
        config = load(["image_size=64", f"cache_dir={tmp_path / 'cache'}", *overrides])
        pixels = load_pixels([path], config.part(ImageSettings))
        decode.notes = pixels.notes
        return pixels.array[0].astype(np.float32)

    return decode


@pytest.fixture
def refusal(decode):
    """The message that an image is refused with, which must name it."""

    def refusal(path, *overrides):
        with pytest.raises(DataError) as error:
            decode(path, *overrides)
        assert f"{path}: " in str(error.value)
        return str(error.value).split(f"{path}: ", 1)[1]

    return refusal


@pytest.fixture
def nifti(tmp_path):
    def nifti(values, affine=None, name="scan.nii"):
        image = nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine)
        image.to_filename(tmp_path / name)
        return tmp_path / name

    return nifti


@pytest.fixture
def ball():
    """A ball of radius 20 mm around the origin, brighter to the right, the front and the top."""

    def ball(affine, shape):
        x, y, z = nibabel.affines.apply_affine(affine, np.indices(shape).T).T
        inside = x**2 + y**2 + z**2 < 400
        return (inside * (300 + x + 2 * y + 4 * z)).astype(np.float32)

    return ball
