import copy
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid

from fedad.data.imaging.read import read
from fedad.data.imaging.scan import to_ras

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


def test_a_real_series_agrees_with_itk(real_data):
    folder = real_data / "t1/dicom"
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder))
    theirs = sitk.DICOMOrient(theirs, "RAS")
    scan = read(folder)
    values, affine = to_ras(scan.values, scan.affine)
    np.testing.assert_array_equal(values, sitk.GetArrayFromImage(theirs).T)
    np.testing.assert_allclose(np.diag(affine)[:3], theirs.GetSpacing(), atol=1e-4)
    np.testing.assert_allclose(affine[:3, 3] * [-1, -1, 1], theirs.GetOrigin(), atol=1e-3)
