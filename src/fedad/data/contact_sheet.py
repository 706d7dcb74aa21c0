"""Pages of thumbnails, for checking by eye what the network will see."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedad.config import Config
from fedad.data.dataset import Dataset
from fedad.data.imaging.files import DICOMS, PICTURES

_SIDE = 128
_ACROSS, _DOWN = 12, 8
_TITLE, _CAPTION = 28, 28  # pixels of height
_MARGIN = 4
_GREY = 40
# The patient's side that is on a picture's left.
_LEFT = {"axial": "R", "coronal": "R", "sagittal": "A"}

Panel = tuple[np.ndarray, str]


def pages(dataset: Dataset, config: Config) -> Iterator[Callable[[], Image.Image]]:
    """A function to draw each page. Scans are ordered by class, so a class's oddities stand out."""
    rows = dataset.manifest.rows.assign(code=dataset.labels)
    order = rows[rows["image"] != ""].sort_values(["code", "site", "subject"]).index.tolist()
    count = _ACROSS // _panel_count(config) * _DOWN
    starts = range(0, len(order), count)
    for number, start in enumerate(starts, 1):
        kind = "Synthetic scans" if dataset.manifest.synthetic else f"data={config.data.name}"
        title = f"{kind}, page {number} of {len(starts)}"
        yield partial(_page, dataset, config, order[start : start + count], title)


def read_row(array: np.ndarray, row: int) -> np.ndarray:
    """A row of a cached array, read past its memory map, which would keep every row resident."""
    assert isinstance(array, np.memmap) and array.filename
    offset = array.offset + row * array.strides[0]
    values = np.fromfile(array.filename, array.dtype, math.prod(array.shape[1:]), offset=offset)
    return values.reshape(array.shape[1:])


def picture(values: np.ndarray) -> Image.Image:
    """Intensities from 0 to 1 as an 8-bit image."""
    return Image.fromarray(np.rint(values.astype(np.float32) * 255).astype(np.uint8))


def _page(dataset: Dataset, config: Config, chosen: list[int], title: str) -> Image.Image:
    assert dataset.pixels
    across = _ACROSS // _panel_count(config)
    width, height = _SIDE * _panel_count(config) + _MARGIN, _SIDE + _CAPTION
    page = Image.new("L", (across * width, _TITLE + -(-len(chosen) // across) * height), _GREY)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(11)
    draw.text((_MARGIN, _MARGIN), title, 255, ImageFont.load_default(16))
    for position, row in enumerate(dataset.manifest.rows.loc[chosen].itertuples()):
        left, top = position % across * width, _TITLE + position // across * height
        is_flat = row.image.lower().endswith((*PICTURES, *DICOMS))
        for i, (values, side) in enumerate(
            _panels(read_row(dataset.pixels.array, row.Index), config)
        ):
            page.paste(_thumbnail(values), (left + i * _SIDE, top))
            if not is_flat and config.preprocess.slicer == "anatomical":
                draw.text((left + i * _SIDE + 2, top + 2), side, 255, font)
        # Drawn apart, so that a long name is cut at the tile's edge.
        caption = Image.new("L", (width - _MARGIN, _CAPTION), _GREY)
        text = f"{row.subject[-20:]}\n#{row.Index + 2}  {row.label[:30]}  {row.site[:30]}"
        ImageDraw.Draw(caption).text((1, 0), text, 255, font, spacing=1)
        page.paste(caption, (left, top + _SIDE))
    return page


def _panel_count(config: Config) -> int:
    return 3 if config.view == "volume" else min(config.preprocess.slices, 3)


def _panels(row: np.ndarray, config: Config) -> list[Panel]:
    """A volume's three middle planes, or the first, middle and last of a scan's slices."""
    if config.view != "volume":
        shown = sorted({0, len(row) // 2, len(row) - 1})
        return [(row[index], _LEFT[config.view]) for index in shown]
    volume = row[0]
    planes = {"axial": 2, "coronal": 1, "sagittal": 0}
    return [
        (volume.take(volume.shape[axis] // 2, axis).T[::-1, ::-1], _LEFT[view])
        for view, axis in planes.items()
    ]


def _thumbnail(values: np.ndarray) -> Image.Image:
    side = max(values.shape)
    padding = [((side - n) // 2, (side - n + 1) // 2) for n in values.shape]
    return picture(np.pad(values, padding)).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
