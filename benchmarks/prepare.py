"""Time `fedad prepare` on synthetic full-size scans, from a cold cache and again from a warm one.

    python benchmarks/prepare.py [--scans 548] [--format nii.gz|nii|dicom] [key=value ...]

The scans share their bytes through hard links, so they need little disk and are read from memory.
Each still has voxels of its own, so none is served from the cache.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import Pool
from pathlib import Path

SHAPE = (256, 256, 170)  # sagittal slices of 1 x 1 x 1.2 mm, as in ADNI
AFFINE = [[0, 0, 1.2, -102], [-1, 0, 0, 110], [0, -1, 0, 110], [0, 0, 0, 1]]
COMMAND = "import sys; from fedad.cli import main; sys.exit(main())"


def head():
    """The MNI template under noise, which is what makes real scans slow to decompress."""
    import numpy as np
    from nilearn import datasets, image

    brain = image.resample_img(datasets.load_mni152_template(), np.array(AFFINE), SHAPE).get_fdata()
    noise = np.random.default_rng(0).normal(0, 20, SHAPE)
    return np.abs(800 * brain + noise).astype(np.int16)


def nifti_pairs(folder: Path, count: int, ending: str) -> Iterator[Path]:
    """Headers that each give the same data another scale."""
    import nibabel
    import numpy as np

    opener = gzip.open if ending else open
    # ADNI's processed files are uncompressed floats; BIDS holds compressed integers.
    values = head().astype(np.int16 if ending else np.float32)
    header = nibabel.Nifti1Pair(values, np.array(AFFINE)).header
    with opener(folder / "data", "wb") as file:
        file.write(values.tobytes("F"))
    for number in range(count):
        header["scl_slope"], header["scl_inter"] = 1 + number / 10_000, 0
        with opener(folder / f"{number}.hdr{ending}", "wb") as file:
            header.write_to(file)
        (folder / f"{number}.img{ending}").hardlink_to(folder / "data")
        yield folder / f"{number}.hdr{ending}"


def dicom_series(folder: Path, count: int) -> Iterator[Path]:
    """Series that differ in their first slice, with the header of a real MR image."""
    from pydicom import examples

    values, header = head(), examples.mr
    header.Rows, header.Columns, header.PixelSpacing = 256, 256, [1, 1]
    header.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
    for number in range(count):
        series = folder / str(number)
        series.mkdir()
        for index in range(SHAPE[2]):
            if number and index:
                (series / f"{index}.dcm").hardlink_to(folder / "0" / f"{index}.dcm")
                continue
            values[0, 0, 0] = number % 100
            values[1, 0, 0] = number // 100
            header.ImagePositionPatient = [round(102 - 1.2 * index, 1), -110, 110]
            header.PixelData = values[:, :, index].tobytes("F")
            header.save_as(series / f"{index}.dcm")
        yield series


def write_cohort(folder: Path, count: int, kind: str) -> None:
    if kind == "dicom":
        scans = dicom_series(folder, count)
    else:
        scans = nifti_pairs(folder, count, kind.removeprefix("nii"))
    rows = [f"{scan.name},person-{n},{'CN' if n % 2 else 'AD'}" for n, scan in enumerate(scans)]
    (folder / "scans.csv").write_text("\n".join(["image,subject,label", *rows]))


def measure(label: str, arguments: list[str]) -> None:
    started = time.perf_counter()
    job = subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(job.pid, 0)
    if status:
        sys.exit("fedad prepare failed")
    print(
        f"{label}: {time.perf_counter() - started:.1f} s, "
        f"{used.ru_utime + used.ru_stime:.1f} s of CPU, peak {used.ru_maxrss / 1024:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=548)
    parser.add_argument("--format", choices=["nii.gz", "nii", "dicom"], default="nii.gz")
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        source.mkdir()
        # In another process, because a child's peak memory starts from its parent's.
        with Pool(1) as pool:
            pool.apply(write_cohort, (source, options.scans, options.format))
        time.sleep(2)  # the cache does not trust the times of a file that was just written
        arguments = ["prepare", "data=table", f"data.table={source}/scans.csv", *overrides]
        arguments += [f"cache_dir={scratch}/cache", f"output_dir={scratch}/runs"]
        for label in ("first", "second"):
            measure(f"{options.scans} scans, {options.format}, {label} run", arguments)


if __name__ == "__main__":
    main()
