import struct
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from fedad.data.imaging.read import fingerprint, read

RAMP = np.arange(64 * 64, dtype=np.uint16).reshape(64, 64)
GREY = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.TIFF"])
@pytest.mark.parametrize("gain", [1, 16])
def test_a_16_bit_image_keeps_its_contrast(tmp_path, decode, name, gain):
    Image.fromarray(RAMP * gain).save(tmp_path / name)
    exact = decode(tmp_path / name, "preprocess.intensity=minmax")[0]
    np.testing.assert_allclose(exact, RAMP / 4095, atol=5e-4)
    np.testing.assert_allclose(decode(tmp_path / name)[0], RAMP / 4095, atol=0.01)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_keeps_its_low_byte(tmp_path, name, channels):
    planes = [RAMP, RAMP, RAMP, np.full_like(RAMP, 65535)][:channels]
    sitk.WriteImage(sitk.GetImageFromArray(np.dstack(planes), isVector=True), tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name).values, RAMP)


def test_a_tiff_whose_zero_is_white_is_turned_round(tmp_path):
    Image.fromarray(RAMP).save(tmp_path / "a.tif", tiffinfo={262: 0})
    np.testing.assert_array_equal(read(tmp_path / "a.tif").values, 4095 - RAMP)


def test_a_bright_marker_does_not_darken_the_picture(tmp_path, decode):
    marked = RAMP.copy()
    marked[0, :8] = 65535
    Image.fromarray(marked).save(tmp_path / "a.png")
    assert decode(tmp_path / "a.png").mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "I;16", "F"])
def test_grey_is_the_same_in_every_mode(tmp_path, mode):
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    Image.fromarray(GREY).convert(mode).save(tmp_path / "other.tif")
    other = read(tmp_path / "other.tif")
    assert fingerprint(other) == fingerprint(read(tmp_path / "plain.png"))
    assert other.notes == ()


def test_colour_becomes_luma_and_is_noted(tmp_path, decode):
    image = Image.fromarray(np.dstack([GREY, GREY[::-1], 255 - GREY]))
    image.save(tmp_path / "a.png")
    np.testing.assert_allclose(read(tmp_path / "a.png").values, image.convert("L"), atol=0.51)
    decode(tmp_path / "a.png")
    (note,) = decode.notes
    assert note.important and note.names == (f"{tmp_path.name}/a.png",)
    assert note.public.startswith("Colour was converted to grey") and "a.png" not in note.public


def test_what_is_transparent_is_black(tmp_path):
    alpha = np.where(np.arange(64) < 32, 255, 0).astype(np.uint8) + np.zeros_like(GREY)
    Image.fromarray(np.dstack([GREY, alpha])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path / "a.png").values, GREY * (alpha > 0))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored a quarter turn anticlockwise
    Image.fromarray(np.rot90(GREY)).save(tmp_path / name, exif=exif, **quality(name))
    np.testing.assert_allclose(read(tmp_path / name).values, GREY, atol=3)


def quality(name):
    return {"quality": 100} if name.endswith("jpg") else {}


def test_a_wide_picture_is_padded_not_squashed(tmp_path, decode):
    wide = np.zeros((100, 400), np.uint8)
    wide[:, 150:250] = 200
    Image.fromarray(wide).save(tmp_path / "a.png")
    rows, columns = np.nonzero(decode(tmp_path / "a.png")[0] > 0.5)
    assert (rows.min(), rows.max()) == (columns.min(), columns.max()) == (24, 39)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_a_truncated_picture_is_refused(tmp_path, refusal, name):
    path = tmp_path / name
    Image.fromarray(GREY).save(path)
    path.write_bytes(path.read_bytes()[:900])
    assert "truncated" in refusal(path)


@pytest.mark.parametrize("side", [9_000, 2_000_000])
def test_an_absurd_size_is_refused(tmp_path, refusal, side):
    path = tmp_path / "a.png"
    Image.fromarray(GREY).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    assert "above the limit of 67,108,864" in refusal(path)


def test_a_stack_of_pages_is_refused(tmp_path, refusal):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page, page])
    assert "3 pages" in refusal(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "setting", ["view=volume", "preprocess.slices=3", "preprocess.register=true"]
)
def test_settings_that_need_a_volume_refuse_a_picture(tmp_path, refusal, setting):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    assert f"{setting} needs a volume" in refusal(tmp_path / "a.png", setting)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("WEBP", "a.png"), ("WEBP", "a.webp"), ("GIF", "a.jpg"), ("PPM", "a.png"), ("PNG", "a.dcm")],
)
def test_a_picture_is_known_by_its_content(tmp_path, kind, name):
    values = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(values).save(tmp_path / name, kind, lossless=True)
    np.testing.assert_array_equal(read(tmp_path / name).values, values)


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"\0\0\0\x18ftypheic", "HEIC"), (b"version https://git-lfs", "git lfs pull")],
)
def test_another_kind_of_file_is_not_called_damaged(tmp_path, refusal, start, cause):
    (tmp_path / "a.jpg").write_bytes(start + bytes(200))
    assert cause in refusal(tmp_path / "a.jpg")
