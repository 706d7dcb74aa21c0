"""`fedad evaluate`: a stored model, or the ensemble of a study's runs, on a labelled source."""

import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from shutil import copyfile
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedad import plugins
from fedad.config import Config, load, typed_keys
from fedad.config.reuse import CHOOSE_SOURCE, with_data
from fedad.console import say
from fedad.data.cache import cache_root
from fedad.data.dataset import Dataset
from fedad.data.train_overlap import SeenPeople, seen_on_this_computer
from fedad.errors import ConfigError
from fedad.files import Outputs, write_outputs
from fedad.models import model_io
from fedad.notes import Note
from fedad.prediction import labelled
from fedad.prediction.train_overlap import why_unknown
from fedad.results import schema
from fedad.results.run import Run
from fedad.results.scoring import client_matters, score
from fedad.results.summary import describe
from fedad.simulation import scoring_clients
from fedad.training.batches import Arrays
from fedad.training.trained_model import TrainedModel

# What a run's result.json says of its model and task, and so holds for an evaluation too.
_INHERITED = ("task", "classes", "majority", "horizon", "pretrained", "weights")


def evaluate(
    folders: Sequence[Path],
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    client: str | None,
    allow: Collection[object],
) -> Run:
    """Score the runs in `folders` on the data that the settings name, and store the result."""
    started = time.perf_counter()
    runs, typed = _members(folders), typed_keys(overrides, settings)
    config = with_data(
        runs[0].settings(), overrides, settings, ["output_dir", "device", "cache_dir"]
    )
    if not typed & CHOOSE_SOURCE:
        plugins.require_allowed({"data": msgspec.to_builtins(config.data)}, allow)
    source = Path(config.data.table or config.data.root or config.data.name).name
    usual = Path("evaluations", f"{folders[0].resolve().name}-on-{Path(source).stem}")
    output = _check_output(Path(config.output_dir) if "output_dir" in typed else usual)

    def open_model(run: Run, owner: str | None) -> TrainedModel:
        return TrainedModel.open(run, owner, config.device, allow)

    places = cache_root(config.cache_dir), Path(load([]).output_dir)
    seen = [seen_on_this_computer(run, client, *places) for run in runs]
    first = (runs[0], client or next(iter(_owners(runs[0], isolated_only=True)), None))
    model = open_model(*first)
    manifest = labelled.read(config, typed, runs[0], model.encoder)
    dataset, scorable, notes, left_out = labelled.scorable(manifest, config, seen)
    rows = dataset.cohort.rows.assign(client=_clients(runs, dataset))

    parts = []
    for run, wanted in zip(runs, scorable, strict=True):
        for owner, own in _assignments(run, client, rows[wanted]):
            member = model if (run, owner) == first else open_model(run, owner)
            parts.append(_predict(member, dataset, own))
    columns = pd.concat(parts).groupby(level=0).mean()
    combined = model.objective.ensemble({name: columns[name].to_numpy() for name in columns})
    truth = dataset.manifest.rows.filter(["subject", "label", "time"])
    table = truth.assign(**combined).join(rows[["image", "site", "client"]])
    if len(runs) > 1:
        table["models"] = scorable.sum(axis=0)

    partly_met = table["subject"][~scorable.all(axis=0)].nunique()
    notes = [*notes, *_notes(runs, client, seen, table, partly_met)]
    result = {key: value for key, value in runs[0].result.items() if key in _INHERITED}
    result |= {
        "status": "finished",
        "synthetic": manifest.synthetic or bool(runs[0].result["synthetic"]),
        "evaluation": {
            "runs": [run.path.resolve().name for run in runs],
            "client": client,
            "source": source,
            "left_out": left_out,
            "partly_met": partly_met,
            "known": all(own.complete for own in seen),
        },
        "notes": [*dataset.notes, *notes],
        "device": model.hardware.name,
        "precision": model.hardware.precision,
    }
    by_client = len(runs) == 1 and client_matters(runs[0].path, runs[0].config, runs[0].result)
    result |= score(result, table, _training_rows(runs), by_client)
    result["seconds"] = {"total": time.perf_counter() - started}
    _write(output, config, table, result)
    stored = Run(output)
    say("\n".join([*(note for note in stored.notes if not note.important), describe(stored)]))
    return stored


def _members(folders: Sequence[Path]) -> list[Run]:
    """The runs in or below `folders`, which must be repeats of one configuration."""
    if not folders:
        raise ConfigError("Name a run's folder, or a folder of runs, to evaluate.")
    found: dict[Path, Run] = {}
    for folder in folders:
        below = [run.path for run in Run.find(folder) if not _is_no_run(run)]
        for path in below if below and Run(folder).path not in below else [folder]:
            found.setdefault(path.resolve(), Run.open(path))
    first, *others = runs = list(found.values())
    if others:
        from fedad.results.report.runs import settings  # which brings matplotlib

        def described(run: Run) -> dict[str, object]:
            return {**settings(run), **{k: run.result.get(k) for k in ("classes", "horizon")}}

        ours = described(first)
        for run in others:
            theirs = described(run)
            if keys := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                advice = ", trained with one horizon=TIME" if keys == ["horizon"] else ""
                raise ConfigError(
                    "The runs of an ensemble may differ only in seed, fold and test_site, but "
                    f"{first.path.name} and {run.path.name} differ in {', '.join(keys)}. "
                    f"Name the runs of one configuration{advice}."
                )
    return runs


def _is_no_run(run: Run) -> bool:
    return run.status != "missing" and bool(run.result.keys() & {"evaluation", "audit"})


def _check_output(folder: Path) -> Path:
    if file := next(filter(Path.is_file, [folder, *folder.parents]), None):
        raise ConfigError(f"output_dir={folder} cannot be a folder, because {file} is a file.")
    if schema.model_files(folder):
        raise ConfigError(f"output_dir={folder} is a run's own folder: choose another.")
    return folder


def _owners(run: Run, isolated_only: bool = False) -> list[str]:
    """The clients whose own models are in the run's folder."""
    if isolated_only and run.config["setting"] != "isolated":
        return []
    return model_io.owners(run.path)


def _clients(runs: Sequence[Run], dataset: Dataset) -> pd.Series:
    """Each row's client in a single run: the one that tested this person, or else its site's."""
    rows = dataset.cohort.rows
    return pd.Series("", rows.index) if len(runs) > 1 else _clients_in(runs[0], rows)


def _clients_in(run: Run, rows: pd.DataFrame) -> pd.Series:
    named = rows["site"] if run.config["partition"]["name"] == "site" else ""
    if run.cohort is None:
        return pd.Series(named, rows.index)
    known = dict(zip(run.cohort["subject"], run.cohort["client"], strict=True))
    return rows["subject"].map(known).astype(object).fillna(named).astype(str)


def _assignments(
    run: Run, client: str | None, rows: pd.DataFrame
) -> Iterator[tuple[str | None, np.ndarray]]:
    """Which of a run's models scores which rows, by the rule of the run's own test."""
    rows, owners = rows.assign(client=_clients_in(run, rows)), _owners(run)
    if client is not None:
        names = np.full(len(rows), client)
    elif run.config["setting"] == "isolated":
        names = scoring_clients(rows, owners, run.config["seed"])
    else:
        names = np.where(rows["client"].isin(owners), rows["client"], "")
    for name in sorted(set(names.tolist())):
        yield name or None, rows.index[names == name].to_numpy()


def _predict(model: TrainedModel, dataset: Dataset, rows: np.ndarray) -> pd.DataFrame:
    """The numeric columns of the predictions for these rows."""
    manifest = dataset.manifest
    has_image = (manifest.rows["image"] != "").to_numpy()
    arrays = Arrays.of(has_image, dataset.pixels, manifest.features, model.encoder)
    columns = model.objective.columns(model.predict(arrays, rows))
    return pd.DataFrame(columns, index=rows).select_dtypes("number")


def _training_rows(runs: Sequence[Run]) -> pd.DataFrame | None:
    """For the baselines."""
    cohorts = [run.cohort for run in runs if run.cohort is not None]
    return pd.concat(own[own["role"] == "train"] for own in cohorts) if cohorts else None


def _notes(
    runs: Sequence[Run],
    client: str | None,
    seen: Sequence[SeenPeople],
    table: pd.DataFrame,
    partly: int,
) -> list[Note]:
    why = next((why_unknown(r) for r, own in zip(runs, seen, strict=True) if not own.complete), "")
    owners = [] if client else _owners(runs[0])
    strangers = table["subject"][~_clients_in(runs[0], table).isin(owners)].nunique()
    model = "a client's model, drawn at random"
    if runs[0].config["setting"] != "isolated":
        model = "the average of the clients' models"
    notes = {
        f"It cannot be known whether the model has met these people: {why}. "
        "If it has, the scores are too high.": why,
        f"{partly:,} people trained or validated some of the {len(runs)} models. Each is scored "
        "by the mean of the others alone: see the column models.": partly,
        f"{strangers:,} people belong to no client with a model, and are scored by {model}. "
        "For one client's, add --client NAME.": owners and strangers,
    }
    return [Note(text, important=True) for text, applies in notes.items() if applies]


def _write(folder: Path, config: Config, table: pd.DataFrame, result: Mapping[str, Any]) -> None:
    # Assembled first, since result.json records the size of each file.
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        table.to_csv(scratch / "predictions.csv", index=False, lineterminator="\n")
        (scratch / "config.yaml").write_bytes(msgspec.yaml.encode(config))
        schema.write(scratch, result)
        files = {path.name: partial(copyfile, path) for path in scratch.iterdir()}
        write_outputs(Outputs(folder, "evaluate", files))
