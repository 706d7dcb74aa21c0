"""Which files make up an image. Needs no decoder, so that a warm start imports none."""

from pathlib import Path

PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
PAIRS = (".hdr", ".img", ".hdr.gz", ".img.gz")
VOLUMES = (".nii", ".nii.gz", ".mgh", ".mgz", *PAIRS)
DICOMS = (".dcm", ".ima", ".dicom")  # the usual endings; a DICOM file may have any, or none


def files_of(image: Path) -> list[Path]:
    """A series folder's files, a header with its data and SPM's orientation, or the one file."""
    if image.is_dir():
        return sorted(
            file for file in image.iterdir() if not file.name.startswith(".") and file.is_file()
        )
    for ending in PAIRS:
        if image.name.lower().endswith(ending):
            stem, spelt = image.name[: -len(ending)], image.name[-len(ending) :]
            endings = (other.upper() if spelt.isupper() else other for other in (*PAIRS, ".mat"))
            return [file for other in endings if (file := image.with_name(stem + other)).exists()]
    return [image]
