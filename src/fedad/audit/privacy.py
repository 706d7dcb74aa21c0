"""`fedad audit privacy`: how much of an image a server could get back at each cut."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure

from fedad.audit import decoder, dependence, reopen
from fedad.audit.activations import ActivationExtractor, Images
from fedad.audit.findings import Findings, aligned, columns, publish, shown
from fedad.config import Config
from fedad.console import progress
from fedad.errors import ConfigError
from fedad.results import bootstrap
from fedad.results.run import Run
from fedad.results.wording import count, estimate
from fedad.seeds import derive_seed, digest
from fedad.training.hardware import Hardware
from fedad.training.trained_model import TrainedModel

_BASELINE = "mean image"
_SHOWN = 6


def audit(
    run: Run,
    config: Config,
    steps: int,
    client: str | None = None,
    output: Path | None = None,
    allow: Collection[object] = (),
) -> Findings:
    if not isinstance(steps, int) or steps < 1:
        raise ConfigError(f"steps must be a whole number of at least 1, not {steps!r}")
    if not config.backbone.networks:
        raise ConfigError(
            f"backbone={config.backbone.name} reads only a table and has no cut: no activation "
            "leaves a client, and there is no image to restore. Its model updates are not audited."
        )
    if len(config.image_names) > 1:
        raise ConfigError(
            "The privacy audit restores one image a row, and this run's view or data.columns.image "
            "names several. Audit a run on each of them alone."
        )
    model = TrainedModel.open(run, client, config.device, allow)
    fastest = Hardware.choose(model.config)
    # The activations cross in the run's precision, whichever machine audits it.
    as_trained = Hardware(fastest.device, run.result["precision"])
    model.network.run_on(as_trained.device, as_trained.dtype)
    dataset = reopen.dataset(run, config, allow)
    extractor = ActivationExtractor(replace(model, hardware=as_trained), dataset)

    held_out = extractor.held_out
    originals = held_out.pixels.float()
    apart = dependence.distances(originals)
    guess = decoder.mean_image(extractor.known.pixels).expand_as(originals)
    floor = similarity(guess, originals)
    rows = [{"cut": _BASELINE} | _score(guess, floor, held_out)]
    pictures = {"original": originals[:_SHOWN], _BASELINE: guess[:_SHOWN]}
    with progress("Training decoders", len(extractor.cuts) * steps) as advance:
        for cut in extractor.cuts:
            known, validation, (maps, _) = (
                extractor.pairs(images, cut)
                for images in (extractor.known, extractor.validation, held_out)
            )
            seed = derive_seed(config.seed, "decoder", cut)
            restored = decoder.restore(known, validation, maps, steps, seed, fastest, advance)
            dcor = columns("dcor", *_dependence(apart, maps, held_out))
            rows.append({"cut": cut} | _score(restored, floor, held_out) | dcor)
            pictures[cut] = restored[:_SHOWN].clone()
            del known, validation, maps  # before the next cut's are made

    table = pd.DataFrame(rows).assign(steps=steps, known_images=len(extractor.known.person))
    paragraphs = [
        _heading(extractor, steps),
        _describe(table),
        "\n".join(_remarks(extractor, config)),
    ]
    folder = output or run.path / ("privacy" if client is None else f"privacy-{digest(client)[:8]}")
    draw = partial(_draw, pictures, table)
    return publish(folder, "privacy", table, draw, paragraphs, dataset.manifest.synthetic)


def similarity(restored: Tensor, originals: Tensor) -> np.ndarray:
    """SSIM by image. A volume's is the mean over its axial slices: a 3D window takes gigabytes."""

    def planes(image: Tensor) -> Tensor:
        return image[None] if image.ndim == 3 else image.movedim(-1, 0)

    scores = [
        structural_similarity_index_measure(planes(one), planes(original), data_range=1.0)
        for one, original in zip(restored, originals, strict=True)
    ]
    return np.array(scores, dtype=float)


def _score(restored: Tensor, floor: np.ndarray, held_out: Images) -> dict[str, Any]:
    originals, person = held_out.pixels.float(), held_out.person
    scores = similarity(restored, originals)
    nearest = torch.cdist(restored.flatten(1), originals.flatten(1)).argmin(dim=1).numpy()
    return {
        **columns("ssim", *_mean(scores, person)),
        **columns("gain", *_mean(scores - floor, person)),
        "matched": int((person[nearest] == person).sum()),
        "images": len(person),
        "people": held_out.people,
    }


def _mean(values: np.ndarray, person: np.ndarray) -> tuple[float, list[float] | None]:
    """With a 95 % interval by bootstrap over people."""
    people = person.max() + 1
    weights = bootstrap.weights(people)[person].astype(float)
    return values.mean(), bootstrap.interval(values @ weights / weights.sum(axis=0), people)


def _dependence(apart: np.ndarray, sent: Tensor, of: Images) -> tuple[float, list[float] | None]:
    theirs = dependence.distances(sent)
    return dependence.correlation(apart, theirs), dependence.interval(apart, theirs, of.person)


def _heading(extractor: ActivationExtractor, steps: int) -> str:
    def size(images: Images) -> str:
        return f"{count(len(images.person), 'image')} of {count(images.people, 'person', 'people')}"

    name = extractor.config.backbone.name
    form = "8 bits" if extractor.config.quantize else extractor.hardware.precision
    return (
        f"What a server could learn from {name}'s activations, in {form}.\n"
        f"Each decoder trained for {count(steps, 'step')} on {size(extractor.known)}.\n"
        f"Scores [95 % interval] are for {size(extractor.held_out)} whom it never saw."
    )


def _describe(table: pd.DataFrame) -> str:
    return aligned(
        {
            "Cut": table["cut"],
            "Distance correlation": ["", *shown(table, "dcor")[1:]],
            "SSIM": shown(table, "ssim"),
            "Above the mean image": ["", *shown(table, "gain")[1:]],
            "Matched": [f"{row.matched}/{row.images}" for row in table.itertuples()],
        }
    )


def _remarks(extractor: ActivationExtractor, config: Config) -> Iterator[str]:
    yield "Matched: restored images whose nearest held-out original is of the right person."
    if config.split == "none":
        yield "This run was not split and sent no activations: the rows show what a cut would send."
    else:
        yield f"This run cut at {config.split}."
    if not config.u_shaped:
        yield "Each image's label crosses a cut as well, unless u_shaped=true."
    if (embeddings := extractor.embeddings(extractor.held_out)) is not None:
        apart = dependence.distances(torch.from_numpy(extractor.held_out.arrays.table))
        yield (
            "So does the table branch's output, whose distance correlation with the table is "
            f"{estimate(*_dependence(apart, embeddings, extractor.held_out))}."
        )
    yield (
        "These are lower bounds: more images, more --steps or a better attack can restore more. "
        "A low score is no proof of privacy."
    )
    if not extractor.dataset.manifest.synthetic:
        yield "The figure shows patients' images. Guard it as you guard the data."


def _draw(pictures: dict[str, Tensor], table: pd.DataFrame, figure: Figure) -> None:
    """A row per person. Of a volume, the middle axial slice."""
    people = len(pictures["original"])
    figure.set_size_inches(len(pictures), people + 0.45)
    figure.set_layout_engine("constrained", w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)
    scores = table.set_index("cut")["ssim"]
    grid = figure.subplots(people, len(pictures), squeeze=False)
    for column, (name, images) in zip(grid.T, pictures.items(), strict=True):
        column[0].set_title(f"{name}\n" + (f"SSIM {scores[name]:.2f}" if name in scores else ""))
        for axes, image in zip(column, images, strict=True):
            if image.ndim == 4:
                image = image[..., image.shape[-1] // 2].mT.flip(1, 2)
            axes.imshow(image.movedim(0, -1).squeeze(-1).numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set_axis_off()
