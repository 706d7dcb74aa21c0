"""Applying a finished run's model to new scans."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedad.console import progress, say
from fedad.data import cells, decode
from fedad.data.train_overlap import seen_by_run
from fedad.errors import ConfigError
from fedad.files import Outputs, write_outputs
from fedad.prediction import overlays, train_overlap
from fedad.prediction.cases import read_cases
from fedad.results.run import Run
from fedad.training.batches import Arrays
from fedad.training.trained_model import TrainedModel

_HEADER = re.compile(
    rb'subject,image,predicted,(p_[^,]*,|"p_[^"]*",)+trained_on,(\w+,)?missing,synthetic_model'
    rb"(,gradcam)?\n"
)


def predict(
    folder: Path,
    files: Sequence[Path],
    *,
    client: str | None,
    root: Path | None,
    output: Path | None,
    gradcam: Path | None,
    device: str | None,
    allow: Collection[object],
) -> pd.DataFrame:
    """A row per scan. Also writes the table to `output` and overlays to `gradcam`, if given."""
    run = Run.open(folder)
    model = TrainedModel.open(run, client, device, allow)
    if gradcam and not model.config.backbone.networks:
        raise ConfigError("--gradcam needs a model that reads images, and this one reads a table")
    if gradcam and any(gradcam.resolve().is_relative_to(file.resolve()) for file in files):
        raise ConfigError(
            f"--gradcam {gradcam} is among the scans, where an overlay would pass for one: "
            "choose another folder"
        )
    if output:
        _check_output(output, folder, files)
    cases = read_cases(files, root, model.config, model.encoder)
    has_image = np.array([any(files) for files in zip(*cases.paths, strict=True)])
    pixels = decode.load_images(cases.paths, model.config.views) if has_image.any() else None
    arrays = Arrays.of(has_image, pixels, cases.features, model.encoder)
    predictions = model.objective.columns(model.predict(arrays))
    table = pd.DataFrame({"subject": cases.subjects, "image": cases.images, **predictions})

    seen = seen_by_run(run, client)
    fingerprints = pixels.fingerprints if pixels else [""] * len(table)
    table = table.join(train_overlap.recognise(cases, fingerprints, seen, run.cohort))
    table["missing"] = cases.missing
    table["synthetic_model"] = bool(run.result["synthetic"])
    outputs = []
    with progress("Drawing Grad-CAM", int(arrays.has_image.sum()) if gradcam else 0) as advance:
        if gradcam:
            table["gradcam"], pictures = overlays.outputs(gradcam, model, arrays, table, advance)
            outputs.append(pictures)
        if output:
            text, earlier = {output.name: to_csv(table)}, partial(_unrecorded, output)
            outputs.append(
                Outputs(output.parent, "predict", text, keep_earlier=True, unrecorded=earlier)
            )
        write_outputs(*outputs)
    for note in (
        *cases.notes,
        *(pixels.notes if pixels else ()),
        *_notes(run, client, table, seen.complete),
    ):
        say(note)
    return table


def to_csv(table: pd.DataFrame) -> str:
    return table.map(cells.inert).to_csv(index=False, lineterminator="\n")


def _unrecorded(output: Path) -> list[str]:
    """Release 0.1.0 kept no record of its files. Its tables are known by their columns."""
    if not output.is_file():
        return []
    with output.open("rb") as file:
        return [output.name] if _HEADER.fullmatch(file.readline(2**16)) else []


def _check_output(output: Path, folder: Path, files: Sequence[Path]) -> None:
    if output.suffix.lower() != ".csv":
        raise ConfigError(f"--output {output} must end in .csv")
    if output.exists() and any(path.exists() and output.samefile(path) for path in files):
        raise ConfigError(f"--output {output} would overwrite the input: choose another name")
    # Even a new file there could pass for one of the run's own tables.
    if output.resolve().parent == folder.resolve():
        raise ConfigError(f"--output {output} is among the run's own files: choose another folder")


def _notes(run: Run, client: str | None, table: pd.DataFrame, complete: bool) -> list[str]:
    def share(rows: pd.Series) -> str:
        return f"{rows.sum():,} of {len(rows):,} rows" if rows.any() else ""

    used = share(table["trained_on"].isin(["yes", "validation"]))
    unknown = share(table["trained_on"] == "unknown")
    incomplete = share(table["missing"] != "")
    why = "they name no ID" if complete else train_overlap.why_unknown(run)
    notes = {
        f"The model was trained or validated on the people in {used}: see trained_on.": used,
        f"Cannot tell if the model was trained on the people in {unknown}: {why}.": unknown,
        f"Inputs are missing in {incomplete}: see missing.": incomplete,
        "This is the average of the clients' models. For a client's own, add --client NAME.": (
            client is None and (run.result.get("personal") or (run.path / "clients").is_dir())
        ),
        "The model was trained on synthetic data: its predictions say nothing about real people.": (
            run.result["synthetic"]
        ),
        "For research, not diagnosis.": True,
    }
    important = [note.public for note in run.notes if note.important and not complete]
    return [*important, *(note for note, applies in notes.items() if applies)]
