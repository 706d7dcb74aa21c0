import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import fedad
from fedad.data.imaging.read import read
from fedad.data.imaging.scan import ReadOptions

COLOUR = ("preprocess.colour=true", "preprocess.intensity=minmax")
RGB = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def test_a_picture_keeps_its_channels_on_one_scale(tmp_path, decode):
    dim = RGB // np.uint8([1, 2, 4])
    Image.fromarray(dim).save(tmp_path / "a.png")
    assert decode(tmp_path / "a.png").shape == (1, 64, 64)
    row = decode(tmp_path / "a.png", *COLOUR)
    np.testing.assert_allclose(row[0], np.moveaxis(dim, -1, 0) / 255, atol=1e-3)
    assert decode.notes == ()


def test_grey_among_colour_has_three_equal_channels(tmp_path, decode):
    Image.fromarray(RGB[..., 0]).save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(decode(path, COLOUR[0]), np.stack([decode(path)] * 3, axis=1))


def test_pictures_that_differ_only_in_colour_are_not_mixed_up(tmp_path, decode):
    # Both have a luma of exactly 1100 where they are lit.
    rows = []
    for name, colour in {"a.tif": (1100, 1100, 1100), "b.tif": (1214, 1100, 801)}.items():
        values = (np.eye(64)[..., None] * colour).astype(np.uint16)
        sitk.WriteImage(sitk.GetImageFromArray(values, isVector=True), tmp_path / name)
        np.testing.assert_array_equal(read(tmp_path / name).values, np.eye(64) * 1100)
        rows.append(decode(tmp_path / name, *COLOUR)[0, :, 0, 0])
    np.testing.assert_allclose(rows, [[1, 1, 1], [1, 1100 / 1214, 801 / 1214]], atol=1e-3)


@pytest.mark.parametrize("stored_as", ["RGB24", "vector"])
def test_a_colour_volume_is_cut_like_a_grey_one(tmp_path, decode, nifti, ball, stored_as):
    affine = nibabel.affines.from_matvec(np.diag([-4.0, 4, 4]), [30, -30, -30])
    grey = (ball(affine, (16, 16, 16)) / 16).astype(np.uint8) * 8
    values = np.stack([grey, grey // 2, grey // 4], axis=-1)
    packed = values.copy(order="C").view([(name, "u1") for name in "RGB"])[..., 0]
    path = nifti(packed if stored_as == "RGB24" else values[..., None, :], affine, "colour.nii")
    for view in (("view=coronal", "preprocess.slices=2"), ("view=volume",)):
        settings = (*view, "preprocess.centre=grid", COLOUR[1])
        expected = decode(nifti(grey, affine), *settings)
        row = decode(path, *settings, COLOUR[0])
        for channel, share in enumerate([1, 1 / 2, 1 / 4]):
            np.testing.assert_allclose(row[:, channel], expected * share, atol=1e-3)


@pytest.mark.parametrize("shape", [(5, 6, 7, 3), (6, 7, 3), (5, 6, 7, 4)])
def test_itks_colour_nifti_is_read_as_itk_reads_it(tmp_path, shape):
    values = np.resize(RGB, shape)
    sitk.WriteImage(sitk.GetImageFromArray(values, isVector=True), tmp_path / "a.nii")
    display = read(tmp_path / "a.nii", ReadOptions(colour=True)).display
    np.testing.assert_array_equal(
        display if len(shape) == 3 else display.swapaxes(0, 2), values[..., :3]
    )


def test_a_displacement_field_is_not_taken_for_colour(nifti, refusal):
    field = np.random.default_rng(0).normal(size=(5, 5, 5, 1, 3)).astype(np.float32)
    assert "vector field" in refusal(nifti(field))


def test_a_class_that_only_colour_shows_is_exported_learned_and_predicted(tmp_path):
    """Red and green pictures of equal luma."""
    random = np.random.default_rng(0)
    for number in range(40):
        label, tint = [("red", (0.98, 0, 0)), ("green", (0, 0.5, 0))][number % 2]
        (tmp_path / label).mkdir(exist_ok=True)
        values = (random.random((32, 32, 1)) * 255 * tint).astype(np.uint8)
        Image.fromarray(values).save(tmp_path / label / f"p{number}.png")
    rows = [f"{file},{file.stem},{file.parent.name}" for file in sorted(tmp_path.glob("*/*.png"))]
    (tmp_path / "t.csv").write_text("\n".join(["image,subject,label", *rows]))
    settings = ["data=table", f"data.table={tmp_path / 't.csv'}", "image_size=32", COLOUR[0]]
    settings.append(f"output_dir={tmp_path / 'runs'}")

    prepared = fedad.prepare(*settings, export=True)
    red, green, _ = Image.open(next(prepared.path.glob("slices/red/*"))).split()
    assert (red.getextrema(), green.getextrema()) == ((0, 255), (0, 0))
    assert Image.open(prepared.sheets[0]).mode == "RGB"

    model = ["backbone=resnet18", "backbone.weights=none", "augment.enabled=true", "clients=1"]
    run = fedad.train(*settings, *model, "rounds=3", "local_epochs=2", "batch_size=8")
    scans = [tmp_path / "red/p0.png", tmp_path / "green/p1.png"]
    table = fedad.predict(run.path, *scans, gradcam=tmp_path / "maps")
    assert table["predicted"].tolist() == ["red", "green"]
