import itertools

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from fedad.config import load
from fedad.data.imaging.convert import convert
from fedad.data.imaging.head import brain_centre
from fedad.data.imaging.read import fingerprint, read
from fedad.data.imaging.scan import Scan, to_ras
from fedad.data.imaging.slicing import coarsen, cut
from fedad.errors import ConfigError

VIEWS = ["axial", "coronal", "sagittal"]
CUBE = from_matvec(np.eye(3), [-31.5] * 3)


def centred(axes, shape):
    return from_matvec(axes, -axes @ (np.array(shape) - 1) / 2)


@pytest.mark.parametrize(
    ("view", "upwards", "leftwards"), [("axial", 2, 1), ("coronal", 4, 1), ("sagittal", 4, 2)]
)
@pytest.mark.parametrize("seed", range(3))
def test_any_tilt_and_voxel_shape_give_an_upright_round_ball(ball, view, upwards, leftwards, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(0.8, 2.0, 3)
    shape = tuple((rng.uniform(50, 70, 3) / sizes).astype(int))
    affine = centred(Rotation.random(random_state=seed).as_matrix() * sizes, shape)
    picture = cut(ball(affine, shape), affine, view, np.zeros(3), 65, field_of_view=65)
    rows, columns = np.nonzero(picture > 150)
    assert abs(np.ptp(rows) - 39) <= 2 and abs(np.ptp(columns) - 39) <= 2
    assert picture[22, 32] - picture[42, 32] == pytest.approx(20 * upwards, abs=0.01)
    assert picture[32, 22] - picture[32, 42] == pytest.approx(20 * leftwards, abs=0.01)


@pytest.mark.parametrize("view", [*VIEWS, "volume"])
def test_axis_order_changes_nothing(ball, view):
    affine = centred(np.diag([2, 1.5, 3]), (30, 41, 18))
    image = nibabel.Nifti1Image(ball(affine, (30, 41, 18)), affine)
    config = load([f"view={view}", "image_size=32"])
    orders = itertools.product(itertools.permutations(range(3)), [(1, 1, 1), (-1, 1, -1)])
    turned = [image.as_reoriented(np.column_stack(order)) for order in orders]
    scans = [Scan(each.get_fdata(dtype=np.float32), each.affine) for each in turned[::3]]
    assert len({fingerprint(scan) for scan in scans}) == 1
    assert len({convert(scan, config)[0].tobytes() for scan in scans}) == 1


def test_slices_lie_where_position_and_spacing_say(nifti, decode, ball):
    path = nifti((ball(CUBE, (64,) * 3) > 0).astype(np.uint8), CUBE)
    settings = ["preprocess.slices=3", "preprocess.position=10", "preprocess.spacing=6"]
    areas = decode(path, "preprocess.centre=grid", *settings).sum(axis=(1, 2))
    np.testing.assert_allclose(areas, np.pi * (400 - np.array([4, 10, 16]) ** 2), rtol=0.03)


def test_a_slice_beyond_the_head_is_refused(nifti, refusal, ball):
    path = nifti(ball(CUBE, (64,) * 3), CUBE)
    assert "blank where it is cut" in refusal(path, "preprocess.position=50")


def test_a_volume_lands_on_the_2_mm_grid(nifti, decode, ball):
    affine = CUBE.copy()
    values = ball(affine, (64,) * 3)
    affine[:3, 3] += 500
    volume = decode(nifti(values, affine), "view=volume", "preprocess.intensity=minmax")
    assert volume.shape == (1, 91, 109, 91)
    assert (volume.min(), volume.max()) == (0, 1)
    inside = np.argwhere(volume[0] > 0.38)
    assert len(inside) * 8 == pytest.approx(4 / 3 * np.pi * 20**3, rel=0.05)
    np.testing.assert_allclose(inside.mean(axis=0), [45, 54, 40], atol=1)


def test_coarsening_keeps_everything_in_place(ball):
    affine = centred(np.diag([0.5, 1, 3]), (101, 51, 17))
    values, coarse = coarsen(ball(affine, (101, 51, 17)), affine, 2.0)
    assert values.shape == (25, 25, 17)
    middle = np.s_[9:16, 9:16, 6:11]
    np.testing.assert_allclose(values[middle], ball(coarse, values.shape)[middle], atol=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["preprocess.orientation=LAR"],
        ["preprocess.orientation=LASS"],
        ["view=volume", "preprocess.slices=3"],
        ["preprocess.slicer=med2image", "preprocess.register=true"],
    ],
)
def test_settings_that_would_be_ignored_are_refused(overrides):
    with pytest.raises(ConfigError, match="preprocess"):
        load(overrides)


@pytest.mark.parametrize("view", VIEWS)
def test_eight_real_axis_orders_give_the_same_slice(real_data, view):
    config = load([f"view={view}", "image_size=96"])
    files = sorted((real_data / "t1/orientations").glob("*.nii.gz"))
    assert len(files) == 8
    assert len({convert(read(file), config)[0].tobytes() for file in files}) == 1


def test_the_burnt_in_r_is_on_the_left(real_data, decode):
    letters = decode(real_data / "t1/orientations/PIL.nii.gz", "image_size=96")[0] > 0.97
    # In the upper part of the letters, the R has a bowl and the L only its stem.
    upper = letters[np.flatnonzero(letters.any(axis=1))[0] :][:20]
    assert upper[:, :48].sum() > 2 * upper[:, 48:].sum() > 0


def test_the_centre_is_in_the_brain_however_much_neck_there_is(real_data):
    scan = read(real_data / "t1/head.nii.gz")
    values, affine = to_ras(scan.values, scan.affine)
    whole = brain_centre(values, affine)
    longer = np.concatenate([values[:, :, :40][:, :, ::-1], values], axis=2)
    lowered = affine @ from_matvec(np.eye(3), [0, 0, -40])
    np.testing.assert_allclose(brain_centre(longer, lowered), whole, atol=3)
    middle = nibabel.affines.apply_affine(affine, np.array(values.shape) / 2)
    assert whole[2] > middle[2] + 10
