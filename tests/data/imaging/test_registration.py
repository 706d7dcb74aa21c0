from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from nilearn import datasets
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedad.config import load
from fedad.data.decode import load_pixels
from fedad.data.imaging import registration
from fedad.data.imaging.read import read
from fedad.data.imaging.slicing import MNI_AFFINE, coarsen, cut, resample
from fedad.data.pixels import GRID


@pytest.fixture(scope="module")
def template():
    image = datasets.load_mni152_template()
    return resample(*coarsen(image.get_fdata(dtype=np.float32), image.affine, 2), MNI_AFFINE, GRID)


def correlation(first, second):
    inside = second > 0.2
    return np.corrcoef(first[inside], second[inside])[0, 1]


def test_a_tilted_shaded_bent_brain_is_restored_the_same_each_time(template, nifti, tmp_path):
    x, y, z = apply_affine(MNI_AFFINE, np.indices(GRID).T).T
    bend = np.indices(GRID) + 1.5 * np.stack([np.sin(y / 20), np.sin(z / 20), np.sin(x / 20)])
    values = ndimage.map_coordinates(template, bend, order=1) * np.exp(x / 200)
    tilt = Rotation.from_euler("xyz", [-20, 6, 10], degrees=True).as_matrix() * [0.85, 0.95, 0.9]
    path = nifti(values.astype(np.float32), from_matvec(tilt, [40, -60, 90]) @ MNI_AFFINE)
    settings = ["view=volume", "preprocess.register=true"]
    configs = [load([*settings, f"cache_dir={tmp_path / name}"]) for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda config: load_pixels([path], config), configs)
    np.testing.assert_array_equal(first.array, second.array)
    assert first.notes == ()
    volume = first.array[0, 0].astype(np.float32)
    assert correlation(volume, template) > 0.9
    white = template > 0.8
    sides = volume[white & (x > 20)].mean(), volume[white & (x < -20)].mean()
    assert sides[0] / sides[1] == pytest.approx(1, abs=0.04)  # about 1.4 before N4


def test_real_heads_land_on_the_template_and_a_reversed_one_is_flagged(
    real_data, template, nifti, monkeypatch
):
    head = read(real_data / "t1/head.nii.gz")
    wrong = nifti(head.values, np.diag([1, 1, -1, 1]) @ head.affine, "upside-down.nii")
    images = [real_data / "t1/head.nii.gz", real_data / "t1/dicom", wrong]
    pixels = load_pixels(images, load(["view=volume", "preprocess.register=true"]))
    assert correlation(pixels.array[0, 0], template) > 0.7
    assert correlation(pixels.array[1, 0], template) > 0.7
    (note,) = pixels.notes
    assert note.startswith("Poor registration") and note.endswith("/upside-down.nii.")

    monkeypatch.delattr(registration, "_align")  # another view must not register again
    settings = ["view=coronal", "image_size=96", "preprocess.field_of_view=192"]
    sliced = load_pixels(images[:1], load([*settings, "preprocess.register=true"]))
    expected = cut(template, MNI_AFFINE, "coronal", np.array([0, -18, 8]), 96, 192)
    assert correlation(sliced.array[0, 0], expected) > 0.65
