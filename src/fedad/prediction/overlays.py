"""A picture per scan: what the network saw, above the same with its Grad-CAM map."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fedad.data.contact_sheet import picture
from fedad.files import Outputs
from fedad.prediction.gradcam import evidence
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.trained_model import TrainedModel

_SIDE = 320
_ACROSS = 5
_CAPTION = 44
_OPACITY = 0.65  # where the evidence is strongest


def outputs(
    folder: Path,
    model: TrainedModel,
    arrays: Arrays,
    table: pd.DataFrame,
    advance: Callable[[], None],
) -> tuple[list[str], Outputs]:
    """The path of each row's picture (empty without an image), and the pictures to write."""
    loader, paths = BatchLoader(arrays, model.hardware.device), [""] * len(table)

    def draw(row: int, path: Path) -> None:
        assert arrays.pictures is not None
        case = table.iloc[row]
        target, verdict = model.objective.explain(case)
        batches = loader.inference_batches(np.array([row]))
        heat = torch.cat([evidence(model.network, b, torch.tensor(target)) for b in batches])
        # The map is drawn over grey, where its own colours can be told from the scan's.
        grey = arrays.pictures[row].reshape(*heat.shape[:2], -1, *heat.shape[2:]).mean(axis=2)
        scaled = (heat / (heat.max() or 1)).cpu().numpy()
        shown = np.flatnonzero(arrays.present[row])
        panels = [panel for i in shown for panel in _panels(grey[:, i], scaled[:, i])]
        _page(panels, _caption(case, verdict, bool(heat.any()))).save(path)
        advance()

    files = {}
    for row in np.flatnonzero(arrays.has_image).tolist():
        stem = PurePath(table["image"].iloc[row]).name.partition(".")[0]
        name = f"{row + 1:04}-" + re.sub(r"[^\w.-]+", "_", stem)[:60] + ".png"
        paths[row], files[name] = str(folder / name), partial(draw, row)
    earlier = partial(_unrecorded, folder, list(files))
    return paths, Outputs(folder, "gradcam", files, keep_earlier=True, unrecorded=earlier)


def _unrecorded(folder: Path, names: list[str]) -> list[str]:
    """Release 0.1.0 kept no record of its files. Its pictures are known by their layout."""
    found = []
    for name in names:
        with suppress(OSError), Image.open(folder / name) as page:
            laid_out = (page.width % _SIDE, page.height % (2 * _SIDE)) == (0, _CAPTION)
            if laid_out and not page.info:  # an editor adds metadata
                found.append(name)
    return found


def _caption(case: pd.Series, verdict: str, found: bool) -> str:
    doubt = "" if found else ". No region supports it."
    synthetic = "Synthetic model. " if case["synthetic_model"] else ""
    return f"{verdict}{doubt}\n{synthetic}For research, not diagnosis."


def _panels(scan: np.ndarray, heat: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Every slice of one image, or a volume's three planes through the peak."""
    if scan.ndim == 3:
        return list(zip(scan, heat, strict=True))
    volume, heat = scan[0], heat[0]
    # Weighted by intensity, since a plane through the air around the head would show nothing.
    peak = np.unravel_index((heat * volume).argmax(), heat.shape)
    point = peak if heat.any() else [side // 2 for side in heat.shape]
    return [
        (volume.take(point[axis], axis).T[::-1, ::-1], heat.take(point[axis], axis).T[::-1, ::-1])
        for axis in (2, 1, 0)
    ]


def _page(panels: list[tuple[np.ndarray, np.ndarray]], caption: str) -> Image.Image:
    across, down = min(len(panels), _ACROSS), -(-len(panels) // _ACROSS)
    page = Image.new("RGB", (across * _SIDE, _CAPTION + 2 * down * _SIDE))
    ImageDraw.Draw(page).text((4, 4), caption, "white", ImageFont.load_default(14))
    for position, panel in enumerate(panels):
        grey, heat = (ImageOps.pad(picture(values), (_SIDE, _SIDE)) for values in panel)
        colours = ImageOps.colorize(heat, black="purple", mid="red", white="yellow")
        mask = heat.point(lambda level: level * _OPACITY)
        left, top = position % _ACROSS * _SIDE, _CAPTION + 2 * (position // _ACROSS) * _SIDE
        page.paste(grey, (left, top))
        page.paste(Image.composite(colours, grey.convert("RGB"), mask), (left, top + _SIDE))
    return page
