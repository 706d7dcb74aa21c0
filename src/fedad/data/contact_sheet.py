"""Pages of thumbnails, for checking by eye what the network will see."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fedad.config.preprocess import ImageSettings
from fedad.data.dataset import Dataset
from fedad.data.imaging.files import DICOMS, PICTURES
from fedad.data.pixels import Pixels

_SIDE = 128
_ACROSS, _DOWN = 12, 8
_TITLE, _CAPTION = 28, 28  # pixels of height
_MARGIN = 4
_GREY = "#282828"
# The patient's side that is on a picture's left.
_LEFT = {"axial": "R", "coronal": "R", "sagittal": "A"}

Panel = tuple[np.ndarray, str]


def pages(
    dataset: Dataset, settings: ImageSettings, kind: str
) -> Iterator[Callable[[], Image.Image]]:
    """A function to draw each page. Scans are ordered by class, so a class's oddities stand out."""
    rows = dataset.manifest.rows.assign(code=dataset.labels)
    order = rows[rows["image"] != ""].sort_values(["code", "site", "subject"]).index.tolist()
    count = _ACROSS // _panel_count(settings) * _DOWN
    starts = range(0, len(order), count)
    for number, start in enumerate(starts, 1):
        title = f"{kind}, page {number} of {len(starts)}"
        yield partial(_page, dataset, settings, order[start : start + count], title)


def read_row(pixels: Pixels, row: int) -> np.ndarray:
    """A row with any colour last. Read past the memory map, which would keep every row resident."""
    array = pixels.array
    assert isinstance(array, np.memmap) and array.filename
    offset = array.offset + row * array.strides[0]
    values = np.fromfile(array.filename, array.dtype, math.prod(array.shape[1:]), offset=offset)
    values = values.reshape(array.shape[1:])
    return np.moveaxis(values, 1, -1) if pixels.channels == 3 else values


def picture(values: np.ndarray) -> Image.Image:
    """Intensities from 0 to 1 as an 8-bit image."""
    return Image.fromarray(np.rint(values.astype(np.float32) * 255).astype(np.uint8))


def _page(dataset: Dataset, settings: ImageSettings, chosen: list[int], title: str) -> Image.Image:
    assert dataset.pixels
    across = _ACROSS // _panel_count(settings)
    width, height = _SIDE * _panel_count(settings) + _MARGIN, _SIDE + _CAPTION
    size = (across * width, _TITLE + math.ceil(len(chosen) / across) * height)
    page = Image.new("RGB" if dataset.pixels.channels == 3 else "L", size, _GREY)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(11)
    draw.text((_MARGIN, _MARGIN), title, "white", ImageFont.load_default(16))
    for position, row in enumerate(dataset.manifest.rows.loc[chosen].itertuples()):
        left, top = position % across * width, _TITLE + position // across * height
        is_flat = row.image.lower().endswith((*PICTURES, *DICOMS))
        for i, (values, side) in enumerate(_panels(read_row(dataset.pixels, row.Index), settings)):
            page.paste(_thumbnail(values), (left + i * _SIDE, top))
            if not is_flat and settings.preprocess.slicer == "anatomical":
                draw.text((left + i * _SIDE + 2, top + 2), side, "white", font)
        # Drawn apart, so that a long name is cut at the tile's edge.
        caption = Image.new("L", (width - _MARGIN, _CAPTION), _GREY)
        text = f"{row.subject[-20:]}\n#{row.Index + 2}  {row.label[:30]}  {row.site[:30]}"
        ImageDraw.Draw(caption).text((1, 0), text, "white", font, spacing=1)
        page.paste(caption, (left, top + _SIDE))
    return page


def _panel_count(settings: ImageSettings) -> int:
    return 3 if settings.view == "volume" else min(settings.preprocess.slices, 3)


def _panels(row: np.ndarray, settings: ImageSettings) -> list[Panel]:
    """A volume's three middle planes, or the first, middle and last of a scan's slices."""
    if settings.view != "volume":
        shown = sorted({0, len(row) // 2, len(row) - 1})
        return [(row[index], _LEFT[settings.view]) for index in shown]
    volume = row[0]
    planes = {"axial": 2, "coronal": 1, "sagittal": 0}
    return [
        (volume.take(volume.shape[axis] // 2, axis).swapaxes(0, 1)[::-1, ::-1], _LEFT[view])
        for view, axis in planes.items()
    ]


def _thumbnail(values: np.ndarray) -> Image.Image:
    return ImageOps.pad(picture(values), (_SIDE, _SIDE), Image.Resampling.BILINEAR)
