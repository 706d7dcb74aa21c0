"""A picture per scan: what the network saw, above the same with its Grad-CAM map."""

import re
from pathlib import Path, PurePath

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fedad.console import progress
from fedad.data.contact_sheet import picture
from fedad.files import atomic
from fedad.prediction.gradcam import evidence
from fedad.prediction.model import Model
from fedad.training.batches import Arrays, BatchLoader

_SIDE = 320
_ACROSS = 5
_CAPTION = 44
_OPACITY = 0.65  # where the evidence is strongest


def save(folder: Path, model: Model, arrays: Arrays, table: pd.DataFrame) -> list[str]:
    """The path of each row's picture; empty for a row without an image."""
    store, paths = BatchLoader(arrays, model.hardware.device), [""] * len(table)
    rows = np.flatnonzero(arrays.has_image)
    with progress("Drawing Grad-CAM", len(rows)) as advance:
        for row in rows:
            assert arrays.pictures is not None
            case = table.iloc[row]
            target = model.trained.classes.index(case["predicted"])
            batches = store.inference_batches(np.array([row]))
            heat = torch.cat([evidence(model.trained.network, b, target) for b in batches])
            panels = _panels(arrays.pictures[row], heat.cpu().numpy())
            name = re.sub(r"[^\w.-]+", "_", PurePath(case["image"]).name.partition(".")[0])[:60]
            paths[row] = str(folder / f"{row + 1:04}-{name}.png")
            with atomic(Path(paths[row])) as scratch:
                _page(panels, _caption(case, model.synthetic, heat.any().item())).save(scratch)
            advance()
    return paths


def _caption(case: pd.Series, synthetic: bool, found: object) -> str:
    predicted = case["predicted"]
    verdict = f"{predicted}, p = {case[f'p_{predicted}']:.2f}"
    return (
        f"{verdict}{'' if found else '. No region supports it.'}\n"
        f"{'Synthetic model. ' * synthetic}For research, not diagnosis."
    )


def _panels(scan: np.ndarray, heat: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Every slice on one colour scale, or a volume's three planes through the peak."""
    heat = heat / (heat.max() or 1)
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
