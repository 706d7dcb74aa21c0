import nibabel
import numpy as np
import pytest
from med2image.med2image import med2image_nii
from PIL import Image


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Run the real package, after giving nibabel back the one method that it misses."""
    monkeypatch.setattr(nibabel.Nifti1Image, "get_data", lambda self: np.asanyarray(self.dataobj))

    def theirs(path, **options):
        med2image_nii(
            inputFile=str(path),
            outputDir=str(tmp_path / "out"),
            outputFileStem="s",
            outputFileType="png",
            verbosity=0,
            **options,
        ).run()
        return [np.asarray(Image.open(file))[..., 0] for file in sorted(tmp_path.rglob("*.png"))]

    return theirs


def levels(row):
    return np.round(row * 255)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_the_middle_slice_agrees_pixel_for_pixel(nifti, decode, theirs, dtype):
    values = np.random.default_rng(0).uniform(0, 250, (64, 40, 9)).astype(dtype)
    path = nifti(values, np.diag([-1.0, 2, 3, 1])[:, [2, 0, 1, 3]])
    (expected,) = theirs(path, sliceToConvert="m")
    ours = levels(decode(path, "preprocess.slicer=med2image")[0])
    np.testing.assert_array_equal(ours[12:52], expected)
    assert not ours[:12].any() and not ours[52:].any()


def test_each_view_is_one_of_its_three_axes(nifti, decode, theirs):
    path = nifti(np.random.default_rng(0).integers(0, 4000, (64, 64, 64)).astype(np.int16))
    settings = ["preprocess.slicer=med2image", "preprocess.slices=3", "preprocess.spacing=2"]
    expected = theirs(path, sliceToConvert="34", reslice=True)
    for view, picture in zip(["sagittal", "coronal", "axial"], expected, strict=True):
        np.testing.assert_array_equal(levels(decode(path, f"view={view}", *settings)[2]), picture)


def test_a_real_head_agrees(real_data, decode, theirs):
    path = real_data / "t1/head.nii.gz"
    (expected,) = theirs(path, sliceToConvert="m")
    ours = decode(path, "preprocess.slicer=med2image", "image_size=150")[0]
    np.testing.assert_array_equal(levels(ours[:, 23:127]), expected)
