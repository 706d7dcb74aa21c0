import os
import shutil
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import joblib
import msgspec
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid

from fedad.config import identity, load
from fedad.config.preprocess import ImageSettings, Preprocess
from fedad.data import decode
from fedad.data.decode import fingerprints, load_pixels
from fedad.data.imaging import convert, image_cache, read
from fedad.errors import DataError


def draw(path, seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 40), np.uint8)).save(path)
    return path


@pytest.fixture
def images(tmp_path):
    (tmp_path / "source").mkdir()
    return [draw(tmp_path / f"source/{number}.bmp", number) for number in range(5)]


@pytest.fixture
def config(tmp_path):
    return load(["image_size=32", f"cache_dir={tmp_path / 'cache'}"])


@pytest.fixture
def work(monkeypatch):
    """Counts the images read and converted since it was last called."""
    monkeypatch.setattr(image_cache, "_SETTLED_NS", 0)
    calls = []

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    def work():
        counts = calls.count("read"), calls.count("convert")
        calls.clear()
        return counts

    spy(read, "read")
    spy(convert, "convert")
    return work


def test_rows_follow_the_images_and_none_is_zeros(images, config):
    chosen = [images[1], None, images[0], images[1]]
    pixels = load_pixels(chosen, config)
    assert (pixels.array.shape, pixels.array.dtype) == ((4, 1, 32, 32), np.float16)
    assert not pixels.array[1].any()
    np.testing.assert_array_equal(pixels.array[[2, 3]], load_pixels(images, config).array[:2])
    assert pixels.fingerprints == fingerprints(chosen, config)
    first, absent, other, again = pixels.fingerprints
    assert first == again != other and absent == ""


def test_only_what_changed_is_redone(images, config, work):
    before = load_pixels(images, config)
    assert work() == (5, 5)
    assert load_pixels(images, config).key == before.key
    assert fingerprints(images, config) == before.fingerprints
    assert work() == (0, 0)

    # The same size and, as after `cp -p`, the same modification time.
    stat = images[2].stat()
    while images[2].stat().st_ctime_ns == stat.st_ctime_ns:
        draw(images[2], 99)
        os.utime(images[2], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_pixels(images, config)
    assert work() == (1, 1)
    assert (after.array != before.array).any(axis=(1, 2, 3)).tolist() == [0, 0, 1, 0, 0]


def scan_in(folder, kind, seed):
    """A scan whose files have the same names and sizes whatever the seed."""
    folder.mkdir()
    values = np.random.default_rng(seed).integers(1, 999, (12, 12, 12), np.int16)
    if kind == "scan.bmp":
        return draw(folder / kind, seed)
    if kind != "dicom":
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / kind)
        return folder / kind
    for z, plane in enumerate(values):
        header = Dataset()
        header.SOPClassUID, header.SOPInstanceUID = uid.MRImageStorage, f"1.2.{z}"
        header.ImageOrientationPatient, header.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [0, 0, z]
        header.set_pixel_data(plane, "MONOCHROME2", 16, generate_instance_uid=False)
        header.save_as(folder / f"{z}.dcm", enforce_file_format=True)
    return folder


@pytest.mark.parametrize("kind", ["scan.bmp", "scan.nii", "scan.img", "dicom"])
@pytest.mark.parametrize("how", ["folders", "folders, no inodes", "link", "inode alone"])
def test_scans_with_equal_sizes_and_times_are_told_apart(tmp_path, config, monkeypatch, kind, how):
    first, second = (scan_in(tmp_path / name, kind, ord(name)) for name in "ab")
    real = Path.stat

    def stat(path, **options):
        found = real(path, **options)
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        inode = {"st_ino": 0} if how in ("folders, no inodes", "link") else {}
        return SimpleNamespace(**fields | inode | {"st_mtime_ns": 0, "st_ctime_ns": 0})

    monkeypatch.setattr(Path, "stat", stat)
    if how in ("link", "inode alone"):
        monkeypatch.setattr(image_cache, "_sample", lambda *_: 0)
    if how == "link":
        (tmp_path / "link").symlink_to(tmp_path / "a")
        first = tmp_path / "link" / first.relative_to(tmp_path / "a")
    before = load_pixels([first, second], config)
    if how == "link":
        (tmp_path / "link").unlink()
        (tmp_path / "link").symlink_to(tmp_path / "b")
    else:
        for old, new in ("ac", "ba", "cb"):
            (tmp_path / old).rename(tmp_path / new)
    after = load_pixels([first], config)
    assert after.fingerprints[0] == before.fingerprints[1] != before.fingerprints[0]
    np.testing.assert_array_equal(after.array[0], before.array[1])


def test_a_file_that_changes_while_it_is_read_is_not_remembered(images, config, work, monkeypatch):
    real, (first, second, *_) = read.read, images
    expected = fingerprints([second, first], load([f"cache_dir={config.cache_dir}-other"]))

    def swap():
        for old, new in [(first, "x"), (second, first), ("x", second)]:
            (first.parent / old).rename(first.parent / new)

    monkeypatch.setattr(image_cache, "_state", lambda image: [image.stat().st_ino])
    with monkeypatch.context() as patch:
        patch.setattr(read, "read", lambda *given: swap() or real(*given))
        assert fingerprints([first], config) == expected[:1]
    swap()
    assert fingerprints([first], config) == expected[1:]


def test_the_settings_of_release_0_1_0_give_its_pixels_and_key(tmp_path, config):
    """An audit of a stored run compares this key. The values are those that 0.1.0 gives."""
    settings = {k: v for k, v in identity(config.preprocess).items() if k != "raw"}
    old = ImageSettings(msgspec.convert(settings, Preprocess), "axial", 32, config.cache_dir)
    values = np.resize(np.array([-3024, -1000, -1000, 40, 900], np.int16), (12, 12, 12))
    nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / "ct.nii")
    pixels = load_pixels([tmp_path / "ct.nii"], old)
    assert (pixels.key[:12], pixels.fingerprints[0][:12]) == ("37e58c9accd6", "4a2ffb1de625")
    assert pixels.array.mean(dtype=float) == pytest.approx(0.4865, abs=1e-4)
    assert load_pixels([tmp_path / "ct.nii"], config).array.mean(dtype=float) < 0.45


@pytest.mark.parametrize("kind", ["scan.bmp", "scan.nii", "dicom"])
@pytest.mark.parametrize(("room", "side_by_side"), [(0.5, 1), (2.5, 2)])
def test_threads_hold_only_as_many_scans_as_fit(
    tmp_path, config, monkeypatch, kind, room, side_by_side
):
    scans = [scan_in(tmp_path / str(seed), kind, seed) for seed in range(6)]
    real, holding, counts = convert.convert, [], []

    def slowly(*given):
        holding.append(None)
        counts.append(len(holding))
        time.sleep(0.02)
        holding.pop()
        return real(*given)

    monkeypatch.setattr(convert, "convert", slowly)
    monkeypatch.setattr(decode, "_cores", lambda: 16)
    monkeypatch.setattr(decode, "_MOST_VALUES_AT_ONCE", room * read.read(scans[0]).values.size)
    load_pixels(scans, config)
    assert len(counts) == 6 and max(counts) <= side_by_side


def test_a_file_just_written_is_not_trusted_to_stay(images, config, work, monkeypatch):
    monkeypatch.setattr(image_cache, "_SETTLED_NS", 10**12)
    load_pixels(images, config)
    load_pixels(images, config)
    assert work() == (10, 5)


def test_moved_files_keep_their_key(images, config, work, tmp_path):
    before = load_pixels(images, config)
    moved = shutil.copytree(tmp_path / "source", tmp_path / "moved")
    assert load_pixels(sorted(moved.iterdir()), config).key == before.key
    assert work() == (10, 5)


@pytest.mark.parametrize("setting", ["image_size=48", "preprocess.intensity=minmax"])
def test_a_setting_changes_the_key_but_no_fingerprint(images, config, setting):
    other = load(["image_size=32", f"cache_dir={config.cache_dir}", setting])
    first, second = load_pixels(images, config), load_pixels(images, other)
    assert first.key != second.key
    assert first.fingerprints == second.fingerprints


def test_an_interrupted_run_resumes(images, config, work, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    load_pixels(images[:3], config)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(convert, "convert", interrupt)
        load_pixels(images, config)
    work()
    assert load_pixels(images, config).array.any(axis=(1, 2, 3)).all()
    assert work() == (2, 2)


def test_a_damaged_cache_is_rebuilt(images, config, work, tmp_path):
    expected = np.array(load_pixels(images, config).array)
    for file in (tmp_path / "cache").rglob("*.*"):
        file.write_bytes(file.read_bytes()[:-20])
    np.testing.assert_array_equal(load_pixels(images, config).array, expected)


def test_every_bad_file_is_listed_and_the_source_is_untouched(images, config, tmp_path):
    images[0].unlink()
    images[1].write_bytes(b"")
    Image.new("L", (40, 40), 3).save(images[2])
    (tmp_path / "source/notes.docx").write_text("not an image at all")
    (tmp_path / "empty").mkdir()
    given = [*images, tmp_path / "source/notes.docx", tmp_path / "empty"]
    before = {file: file.stat().st_ctime_ns for file in (tmp_path / "source").iterdir()}
    with pytest.raises(DataError) as error:
        load_pixels(given, config)
    assert str(error.value).split("\n  ") == [
        "5 of 7 images cannot be used:",
        f"{given[0]}: there is no such file",
        f"{given[1]}: the file is empty",
        f"{given[2]}: the image is blank: every value is 3",
        f"{given[5]}: it is damaged, or not NIfTI, Analyze, DICOM, PNG, JPEG or TIFF",
        f"{given[6]}: it holds no DICOM image",
    ]
    assert before == {file: file.stat().st_ctime_ns for file in (tmp_path / "source").iterdir()}


def test_a_sweeps_workers_share_one_cache(images, config, tmp_path):
    jobs = [joblib.delayed(load_pixels)(images, config)] * 2
    first, second = joblib.Parallel(2)(jobs)
    np.testing.assert_array_equal(first.array, second.array)
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 1


def test_memory_does_not_grow_with_the_cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_MOST_THREADS", 1)
    config = load(["view=volume", f"cache_dir={tmp_path}"])
    images = [tmp_path / f"{number}.nii" for number in range(12)]
    for number, path in enumerate(images):
        values = np.random.default_rng(number).random((20, 20, 20), np.float32)
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(path)
    peaks = []
    for cohort in (images[:1], images[1:3], images[3:]):  # the first pays for the imports
        tracemalloc.start()
        load_pixels(cohort, config)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20  # less than one row more
