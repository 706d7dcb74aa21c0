import gzip

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec

from fedad.data.imaging.read import fingerprint, read
from fedad.data.imaging.scan import ReadOptions

VALUES = np.random.default_rng(0).integers(1, 3000, (10, 12, 14)).astype(np.int16)
LAS = np.diag([-2.0, 3, 4, 1])


def analyze(path):
    header = nibabel.AnalyzeHeader(endianness=">")
    header.set_data_dtype(np.int16)
    nibabel.AnalyzeImage(VALUES[..., None], LAS, header).to_filename(path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.NII.GZ", "a.hdr", "a.img.gz", "a.mgz"])
def test_every_container_gives_the_same_scan(tmp_path, name):
    nibabel.save(nibabel.Nifti1Image(VALUES, LAS), tmp_path / name)
    scan = read(tmp_path / name)
    np.testing.assert_array_equal(scan.values, VALUES)
    np.testing.assert_allclose(scan.affine, LAS, atol=1e-5)


def test_stored_integers_are_scaled(tmp_path):
    image = nibabel.Nifti1Image(VALUES / 7 - 100, LAS, dtype=np.int16)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read(tmp_path / "a.nii").values, VALUES / 7 - 100, atol=0.01)


def test_metres_become_millimetres(tmp_path):
    image = nibabel.Nifti1Image(VALUES, np.diag([0.001, 0.001, 0.001, 1]))
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read(tmp_path / "a.nii").affine, np.eye(4), atol=1e-6)


@pytest.mark.parametrize("ending", ["hdr", "img"])
def test_oasis_atlas_files_are_las(tmp_path, nifti, ending):
    scan = read(analyze(tmp_path / f"OAS1_0012_MR1_mpr_n4_anon_111_t88_masked_gfc.{ending}"))
    np.testing.assert_array_equal(scan.affine, LAS)
    assert fingerprint(scan) == fingerprint(read(nifti(VALUES[::-1].astype(np.float32))))


def test_other_analyze_files_need_their_orientation_stated(tmp_path, refusal):
    path = analyze(tmp_path / "OAS1_0012_MR1_mpr-1_anon.hdr")
    assert "preprocess.orientation" in refusal(path)
    affine = read(path, ReadOptions("ASL")).affine
    assert nibabel.aff2axcodes(affine) == ("A", "S", "L")
    np.testing.assert_array_equal(nibabel.affines.voxel_sizes(affine), [2, 3, 4])


def test_spm_keeps_an_orientation_beside_the_pair(tmp_path):
    affine = LAS[:, [1, 2, 0, 3]]
    nibabel.Spm2AnalyzeImage(VALUES, affine).to_filename(tmp_path / "a.hdr")
    np.testing.assert_allclose(read(tmp_path / "a.hdr").affine, affine)


def test_a_nifti_without_orientation_is_refused(tmp_path, refusal):
    nibabel.Nifti1Image(VALUES, None).to_filename(tmp_path / "a.nii")
    assert "preprocess.orientation" in refusal(tmp_path / "a.nii")


def test_a_stated_orientation_never_overrides_a_header(nifti):
    np.testing.assert_array_equal(read(nifti(VALUES, LAS), ReadOptions("PIR")).affine, LAS)


def test_nan_is_background(nifti, decode, ball):
    affine = from_matvec(np.eye(3) * 2, [-31] * 3)
    values = ball(affine, (32,) * 3)
    clean = decode(nifti(values, affine))
    masked = decode(nifti(np.where(values, values, np.nan), affine))
    assert "NaN" in decode.notes[0]
    assert np.isfinite(masked).all()
    assert np.corrcoef(masked.ravel(), clean.ravel())[0, 1] > 0.8
    assert masked[0, 0, 0] == 0


def test_a_volume_of_one_slice_is_a_picture(nifti):
    scan = read(nifti(VALUES[:, :, :1], LAS))
    assert (scan.affine, scan.aspect) == (None, 1.5)
    np.testing.assert_array_equal(scan.values, VALUES[:, ::-1, 0].T)


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (np.stack([VALUES] * 5, axis=-1), LAS, "4D series of 5 volumes"),
        (VALUES * 0 + 7, LAS, "blank: every value is 7"),
        (VALUES * np.nan, LAS, "blank: every value is NaN"),
        (VALUES.astype(np.complex64), LAS, "complex"),
        (VALUES, np.diag([5000.0, 1, 1, 1]), "voxel size of 5000 x 1 x 1 mm"),
        (VALUES, from_matvec(np.ones((3, 3)) + np.eye(3) * 1e-3), "degenerate"),
    ],
)
def test_unusable_volumes_are_refused(nifti, refusal, values, affine, cause):
    assert cause in refusal(nifti(values, affine))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kept", [100, 2000, -3])
def test_a_truncated_volume_is_refused(nifti, refusal, name, kept):
    path = nifti(VALUES, name=name)
    path.write_bytes(path.read_bytes()[:kept])
    assert "truncated" in refusal(path)


def test_a_changed_byte_fails_the_checksum(nifti, tmp_path, refusal):
    data = bytearray(gzip.compress(nifti(VALUES).read_bytes(), compresslevel=0))
    data[2000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    assert "damaged" in refusal(tmp_path / "a.nii.gz")


def test_an_absurd_size_is_refused(nifti, refusal):
    path = nifti(VALUES)
    data = bytearray(path.read_bytes())
    data[42:48] = np.array([30_000] * 3, np.int16).tobytes()
    path.write_bytes(data)
    assert "claims a size of 30000 x 30000 x 30000" in refusal(path)


@pytest.mark.parametrize(("given", "lost"), [("hdr", "img"), ("img", "hdr")])
def test_half_a_pair_is_refused(tmp_path, refusal, given, lost):
    path = analyze(tmp_path / f"a.{given}")
    path.with_suffix(f".{lost}").unlink()
    assert "both its .hdr and its .img" in refusal(path)


@pytest.mark.parametrize(
    ("qform", "sform", "noted"),
    [
        ([-1, 1, 1], [1, 1, 1], True),
        ([-1, -1, 1], [1, 1, 1], True),
        ([-1, 1, 1], [-1.1, 0.9, 1], False),  # the sform of a registration
        (None, [1, 1, 1], False),
    ],
)
def test_a_header_that_disagrees_on_left_and_right_is_noted(tmp_path, decode, qform, sform, noted):
    image = nibabel.Nifti1Image(VALUES, None)
    image.set_qform(qform and np.diag([*qform, 1.0]), 1 if qform else 0)
    image.set_sform(np.diag([*sform, 1.0]), 1)
    image.to_filename(tmp_path / "a.nii")
    decode(tmp_path / "a.nii")
    found = [(note.important, note.names) for note in decode.notes if "sform" in note]
    assert found == ([(True, (f"{tmp_path.name}/a.nii",))] if noted else [])


@pytest.mark.parametrize(("name", "wrong"), [("a.nii.gz", "b.nii"), ("a.nii", "b.nii.gz")])
def test_a_wrong_ending_is_named_as_the_cause(nifti, refusal, tmp_path, name, wrong):
    message = refusal(nifti(VALUES, name=name).rename(tmp_path / wrong))
    assert message.endswith(f"rename it to end in {name[1:]}")
