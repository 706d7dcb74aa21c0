import copy
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import Dataset, uid

from fedad.data.imaging import remarks
from fedad.data.imaging.read import read
from fedad.data.imaging.scan import ReadOptions, to_ras

VALUES = np.random.default_rng(0).integers(1, 3000, (6, 8, 10)).astype(np.uint16)


def image(values, **attributes):
    header = Dataset()
    header.SOPClassUID, header.SeriesInstanceUID = uid.MRImageStorage, "1.2.3"
    header.set_pixel_data(values, "MONOCHROME2", 16)
    header.update(attributes)
    return header


def save(header, path):
    header.save_as(path, enforce_file_format=True)
    return path


@pytest.fixture
def series(tmp_path):
    """Oblique slices, each with its own scale, whose names and numbers are out of order."""
    folder = tmp_path / "series"
    folder.mkdir()
    for name, index in enumerate([3, 0, 5, 1, 4, 2]):
        header = image(
            VALUES[index],
            ImageOrientationPatient=[0.8, 0.6, 0, 0, 0, -1],
            ImagePositionPatient=[10 - 3 * index, 4 * index, 20],
            PixelSpacing=[2, 3],
            InstanceNumber=name,
            RescaleSlope=index + 1,
            RescaleIntercept=-100,
        )
        save(header, folder / f"IM{name}")
    return folder


def change(path, **attributes):
    header = pydicom.dcmread(path)
    header.update(attributes)
    save(header, path)


def test_a_series_is_sorted_rescaled_and_placed(series):
    (series / "notes.xml").write_text("<scan/>")
    (series / ".DS_Store").write_text("x")
    scan = read(series)
    np.testing.assert_array_equal(scan.values.T, VALUES * np.arange(1.0, 7)[:, None, None] - 100)
    expected = [[-2.4, 0, 3, -10], [-1.8, 0, -4, 0], [0, -2, 0, 20], [0, 0, 0, 1]]
    np.testing.assert_allclose(scan.affine, expected, atol=1e-9)


@pytest.mark.filterwarnings("error")
def test_an_anonymisers_invalid_uid_is_read_without_a_warning(tmp_path):
    path = save(image(VALUES[0], SeriesInstanceUID="1.2.345"), tmp_path / "one.dcm")
    path.write_bytes(path.read_bytes().replace(b"1.2.345\0", b"1.2.anon"))
    np.testing.assert_array_equal(read(path).values, VALUES[0])


def test_an_enhanced_file_equals_its_series(series, tmp_path):
    def group(**sequences):
        item = Dataset()
        for name, attributes in sequences.items():
            inner = Dataset()
            inner.update(attributes)
            setattr(item, name, [inner])
        return item

    shared = group(
        PlaneOrientationSequence={"ImageOrientationPatient": [0.8, 0.6, 0, 0, 0, -1]},
        PixelMeasuresSequence={"PixelSpacing": [2, 3]},
    )
    frames = [
        group(
            PlanePositionSequence={"ImagePositionPatient": [10 - 3 * index, 4 * index, 20]},
            PixelValueTransformationSequence={"RescaleSlope": index + 1, "RescaleIntercept": -100},
        )
        for index in reversed(range(6))
    ]
    header = image(
        VALUES[::-1].copy(),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )
    scan, expected = read(save(header, tmp_path / "a.dcm")), read(series)
    np.testing.assert_array_equal(scan.values, expected.values)
    np.testing.assert_array_equal(scan.affine, expected.affine)


def test_monochrome1_is_shown_as_monochrome2(tmp_path, decode):
    plain = save(image(VALUES[0]), tmp_path / "a.dcm")
    inverse = image(4095 - VALUES[0], PhotometricInterpretation="MONOCHROME1")
    np.testing.assert_array_equal(decode(save(inverse, tmp_path / "b.dcm")), decode(plain))


@pytest.mark.parametrize("plane", [[1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1], [0, 1, 0, 0, 0, -1]])
def test_a_single_slice_is_upright_and_in_proportion(tmp_path, plane):
    usual = image(VALUES[0], ImageOrientationPatient=plane, PixelSpacing=[2, 1])
    turned = image(
        VALUES[0].T.copy(), ImageOrientationPatient=plane[3:] + plane[:3], PixelSpacing=[1, 2]
    )
    for header in (usual, turned):
        scan = read(save(header, tmp_path / "a.dcm"))
        np.testing.assert_array_equal(scan.values, VALUES[0])
        assert (scan.affine, scan.aspect) == (None, 2)


def test_compressed_and_bare_files_are_read(tmp_path):
    packed, bare = image(VALUES[0]), image(VALUES[0])
    packed.compress(uid.RLELossless)
    del bare.file_meta
    bare.save_as(tmp_path / "bare", implicit_vr=True, little_endian=True)
    for path in (save(packed, tmp_path / "a.dcm"), tmp_path / "bare"):
        np.testing.assert_array_equal(read(path).values, VALUES[0])


def test_a_report_beside_the_slices_is_passed_over(series):
    report = copy.deepcopy(pydicom.dcmread(series / "IM0"))
    del report.PixelData
    report.SOPClassUID = report.file_meta.MediaStorageSOPClassUID = uid.BasicTextSRStorage
    save(report, series / "report.dcm")
    assert read(series).values.shape == (10, 8, 6)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "slices are missing"),
        (lambda file: shutil.copy(file, file.with_name("again")), "7 images at 6 positions"),
        (lambda file: change(file, SeriesInstanceUID="1.2.4"), "2 DICOM series"),
        (lambda file: change(file, ImageOrientationPatient=[1, 0, 0, 0, 1, 0]), "different planes"),
        (lambda file: change(file, Rows=60_000, Columns=60_000), "IM0: its header claims a size"),
        (lambda file: change(file, ImageType=["ORIGINAL", "MOSAIC"]), "4D series"),
        (lambda file: file.write_bytes(file.read_bytes()[:-40]), "IM0 is truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:-172]), "IM0: the file is truncated"),
        (lambda file: file.write_bytes(b""), "IM0: it is damaged"),
    ],
)
def test_a_broken_series_is_refused(series, refusal, damage, cause):
    damage(series / "IM0")
    assert cause in refusal(series)


def test_a_vendors_file_without_pixels_is_passed_over(series):
    private = pydicom.dcmread(series / "IM0", specific_tags=["SOPClassUID", "SOPInstanceUID"])
    private.SOPClassUID = private.file_meta.MediaStorageSOPClassUID = "1.3.46.670589.11.0.0.12.2"
    save(private, series / "XX_0001")
    assert read(series).values.shape == (10, 8, 6)


def axial(folder, slices, heights, **attributes):
    folder.mkdir()
    plane = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [6, 6]}
    for number, (values, height) in enumerate(zip(slices, heights, strict=True)):
        place = {"ImagePositionPatient": [0, 0, float(height)]}
        save(image(values, **plane, **place, **attributes), folder / f"{number}.dcm")
    return folder


@pytest.mark.parametrize(
    "heights",
    [[0, 2, 4, 6, 8, 12, 16, 20], [0, 4, 8, 12, 15, 17, 19, 21], [0, 1, 2, 6, 10, 14, 15, 16]],
)
def test_slices_whose_step_changes_lie_where_their_headers_say(tmp_path, heights):
    slices = [VALUES[0] + np.uint16(10 * height) for height in heights]
    scan = read(axial(tmp_path / "ct", slices, heights))
    levels = scan.affine[2, 3] + scan.affine[2, 2] * np.arange(scan.values.shape[2])
    assert (levels[0], levels[-1]) == pytest.approx((0, heights[-1]))
    np.testing.assert_allclose(scan.values[0, 0], VALUES[0, 0, 0] + 10 * levels, atol=1e-3)
    assert scan.notes == (remarks.UNEVEN,)


@pytest.mark.parametrize(
    "heights", [[0, 1, 2, 3, 5], [0, 1, 3, 5, 6, 7], [0, 1, 2, 3, 5, 7, 9, 13, 15, 17, 19]]
)
def test_a_gap_is_not_taken_for_a_change_of_step(tmp_path, refusal, heights):
    folder = axial(tmp_path / "ct", [VALUES[0]] * len(heights), heights)
    assert "slices are missing after number" in refusal(folder)


def ct_head():
    """Stored values with air at 24, and the mask of what lies outside the scanner's circle."""
    z, y, x = np.indices((24, 32, 32)) * 6.0
    radius = np.sqrt((x - 93) ** 2 + (y - 93) ** 2 + (z - 50) ** 2)
    head = np.select([radius < 55, radius < 67], [1059, 2024], 24).astype(np.int16)
    return head, np.hypot(x - 93, y - 93) > 96


CT = {"SOPClassUID": uid.CTImageStorage, "RescaleSlope": 1, "RescaleIntercept": -1024}


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (-2000, {"PixelPaddingValue": -2000}),
        (3000, {"PixelPaddingValue": 3000}),
        (-50, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1}),
        (-2000, {}),
    ],
)
def test_a_cts_padding_is_air(tmp_path, decode, value, declared):
    (head, outside), heights = ct_head(), np.arange(24) * 6
    plain = axial(tmp_path / "plain", head, heights, **CT)
    padded = np.where(outside, np.int16(value), head)
    padded = axial(tmp_path / "padded", padded, heights, **CT, **declared)
    np.testing.assert_array_equal(decode(padded), decode(plain))
    np.testing.assert_array_equal(decode(padded / "8.dcm"), decode(plain / "8.dcm"))
    assert abs(decode(padded, "preprocess.raw=true") - decode(plain)).max() > 0.02


def test_padding_at_the_value_of_air_leaves_tissue_alone(tmp_path):
    head = np.where(ct_head()[0] == 24, np.int16(0), ct_head()[0])
    scan = read(axial(tmp_path / "ct", head, range(24), **CT, PixelPaddingValue=0))
    assert (scan.display, scan.notes) == (None, ())


def test_padding_is_found_after_conversion_to_nifti(nifti, decode):
    (head, outside), affine = ct_head(), np.diag([6.0, 6, 6, 1])
    plain = decode(nifti((head - 1024).T, affine))
    padded = nifti(np.where(outside, np.int16(-3024), head - 1024).T, affine, "padded.nii")
    np.testing.assert_array_equal(decode(padded), plain)
    # A phase map's background is its lowest value too, and its other values are not air.
    phase = np.random.default_rng(0).uniform(-4096, 4096, head.shape).astype(np.float32)
    assert read(nifti(np.where(outside, -4096, phase), affine)).display is None


@pytest.mark.parametrize(
    ("window", "brain", "bone"), [("brain", 35 / 80, 1), ("[400,2000]", 635 / 2000, 0.8)]
)
def test_a_window_fixes_the_hounsfield_range(tmp_path, decode, window, brain, bone):
    folder = axial(tmp_path / "ct", ct_head()[0], np.arange(24) * 6, **CT)
    picture = decode(folder, f"preprocess.window={window}")[0]
    found = picture[0, 0], picture[32, 32], picture.max()
    assert found == pytest.approx((0, brain, bone), abs=1e-3)


RAMP = np.tile(np.arange(64, dtype=np.uint16) * 65, (64, 1))
GAMMA = (4095 * np.linspace(0, 1, 4096) ** 0.35).astype("<u2")


def table(data, first=0, bits=16, vr="OW"):
    item = Dataset()
    item.LUTDescriptor = [len(data), first, bits]
    item.add_new("LUTData", vr, data.tobytes() if vr == "OW" else data.tolist())
    return {"VOILUTSequence": [item]}


def radiograph(path, **attributes):
    return save(image(RAMP, SOPClassUID=uid.ComputedRadiographyImageStorage, **attributes), path)


@pytest.mark.parametrize(
    ("attributes", "shown"),
    [
        (table(GAMMA), GAMMA[RAMP]),
        (table(GAMMA, vr="US") | {"WindowCenter": 9, "WindowWidth": 9}, GAMMA[RAMP]),
        (table(GAMMA[:2000], 500), GAMMA[RAMP.clip(500, 2499) - 500]),
        (table((GAMMA >> 4).astype("u1"), bits=8), GAMMA[RAMP] >> 4),
        (table(GAMMA) | {"PhotometricInterpretation": "MONOCHROME1"}, 4095 - GAMMA[RAMP]),
        ({"WindowCenter": [1000, 5], "WindowWidth": [1000, 5]}, RAMP.clip(500, 1499)),
        (
            {"WindowCenter": 2000, "WindowWidth": 1000, "RescaleSlope": 2, "RescaleIntercept": 0},
            (2 * RAMP).clip(1500, 2499),
        ),
        (
            {"WindowCenter": 900, "WindowWidth": 2000, "VOILUTFunction": "SIGMOID"},
            1 / (1 + np.exp(-4 * (RAMP - 900.0) / 2000)),
        ),
    ],
)
def test_a_radiograph_looks_like_a_viewers_export(tmp_path, decode, attributes, shown):
    Image.fromarray(shown.astype(np.float32)).save(tmp_path / "export.tif")
    path = radiograph(tmp_path / "a.dcm", **attributes)
    np.testing.assert_allclose(decode(path), decode(tmp_path / "export.tif"), atol=1e-3)


def test_a_curve_leaves_raw_values_slices_and_the_fingerprint_alone(tmp_path, decode):
    plain, curved = radiograph(tmp_path / "a.dcm"), radiograph(tmp_path / "b.dcm", **table(GAMMA))
    assert decode(curved)[0, 32, 16] == pytest.approx(0.62, abs=0.01)
    np.testing.assert_array_equal(decode(curved, "preprocess.raw=true"), decode(plain))
    np.testing.assert_array_equal(read(curved).values, RAMP)
    mr_slice = save(image(RAMP, WindowCenter=100, WindowWidth=100), tmp_path / "c.dcm")
    np.testing.assert_array_equal(decode(mr_slice), decode(plain))


@pytest.mark.parametrize(("centre", "width"), [(100, 0), (90_000, 10)])
def test_a_window_that_shows_nothing_is_noted_and_not_applied(tmp_path, centre, width):
    scan = read(radiograph(tmp_path / "a.dcm", WindowCenter=centre, WindowWidth=width))
    assert (scan.display, scan.notes) == (None, (remarks.BAD_CURVE,))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
def test_lossless_jpeg_is_read_and_rescaled_once(tmp_path, refusal, dtype):
    stored, path = (RAMP - np.int16(900)).astype(dtype), tmp_path / "a.dcm"
    sitk.WriteImage(sitk.GetImageFromArray(stored), path, useCompression=True, compressor="JPEG")
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    change(path, RescaleSlope=2, RescaleIntercept=-5, PhotometricInterpretation="MONOCHROME1")
    values = 2.0 * stored - 5
    np.testing.assert_array_equal(read(path).values, values.max() + values.min() - values)

    (stream,) = pydicom.encaps.generate_frames(pydicom.dcmread(path).PixelData)
    change(path, PixelData=pydicom.encaps.encapsulate([stream[:200]]))
    assert "damaged" in refusal(path)


def test_colour_keeps_its_channels_in_a_series_and_in_one_slice(tmp_path):
    rgb = np.stack([VALUES >> shift for shift in (4, 5, 6)], axis=-1).astype(np.uint8)
    folder = axial(tmp_path / "rgb", VALUES, range(6))
    for number, values in enumerate(rgb):
        header = pydicom.dcmread(folder / f"{number}.dcm")
        header.set_pixel_data(values, "RGB", 8)
        header["PixelData"].VR = "OB"
        save(header, folder / f"{number}.dcm")
    options = ReadOptions(colour=True)
    np.testing.assert_array_equal(read(folder, options).channels, rgb.T)
    np.testing.assert_array_equal(read(folder / "2.dcm", options).display, rgb[2])


def test_a_real_series_agrees_with_itk(real_data):
    folder = real_data / "t1/dicom"
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder))
    theirs = sitk.DICOMOrient(theirs, "RAS")
    scan = read(folder)
    values, affine = to_ras(scan.values, scan.affine)
    np.testing.assert_array_equal(values, sitk.GetArrayFromImage(theirs).T)
    np.testing.assert_allclose(np.diag(affine)[:3], theirs.GetSpacing(), atol=1e-4)
    np.testing.assert_allclose(affine[:3, 3] * [-1, -1, 1], theirs.GetOrigin(), atol=1e-3)
