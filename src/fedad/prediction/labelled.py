"""A labelled source as a stored model reads it, without the people whom that model has met."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from fedad.config import Config
from fedad.config.data import Columns, Data
from fedad.config.reuse import CHOOSE_SOURCE
from fedad.data import cells, sources, tables
from fedad.data import dataset as datasets
from fedad.data.cohort import Cohort
from fedad.data.feature_columns import CHOOSE_FEATURES, matches
from fedad.data.features import Category, TableEncoder
from fedad.data.manifest import Manifest
from fedad.data.sources.adni_columns import without_codes
from fedad.data.sources.assemble import UNUSED_SPLIT
from fedad.data.splitting import subset
from fedad.data.train_overlap import SeenPeople
from fedad.errors import ConfigError, DataError
from fedad.notes import Note, some
from fedad.prediction.cases import unseen_categories
from fedad.results.run import Run

_NO_CLASS = "No row has one of the model's classes (data.relabel renames labels)"
_USUAL = Columns("image", "label", "subject", "site")
_OTHER_LABEL = re.compile(r"the label '(.*)' is not in data\.classes")


class Scorable(NamedTuple):
    dataset: datasets.Dataset
    by_model: np.ndarray  # (models, rows): whether that model may score that row
    notes: list[Note]
    left_out: int  # people


def read(
    config: Config, typed: Collection[str], run: Run, encoder: TableEncoder | None
) -> Manifest:
    """Read `config.data` with the model's classes and features. The user gave the `typed` keys."""
    classes = tuple(run.result["classes"]) if config.task == "classification" else ()
    trained = run.settings().data
    data = msgspec.structs.replace(config.data, columns=_columns(config, typed, trained.columns))
    data = _for_model(data, typed, trained, classes, encoder)
    try:
        manifest = sources.read(data, task=config.task, features=bool(encoder), partial=True)
    except DataError as error:
        needs = [f"predicts {', '.join(classes)}"] if classes else []
        needs += [f"reads the columns {some(encoder.columns)}"] if encoder else []
        said = str(error).replace(CHOOSE_FEATURES, "").rstrip()
        if config.data.classes is None:
            said = re.sub(r"data.classes lists .*, which no row has", _NO_CLASS, said)
        raise DataError(f"{said}\nThe model {' and '.join(needs)}." if needs else said) from None
    if trained.name == "adni":
        manifest = replace(manifest, features=without_codes(manifest.features))
    reasons = manifest.left_out_by_kind()
    others = [found[1] for reason in reasons if (found := _OTHER_LABEL.fullmatch(reason))]
    if others and config.data.classes is None:
        raise DataError(
            f"The data has the labels {some(others)}, and the model knows only "
            f"{', '.join(classes)}. Leave them out with 'data.classes=[{','.join(classes)}]', "
            f"or rename them, as in 'data.relabel=[{others[0]}={classes[-1]}]'."
        )
    if manifest.rows.empty:
        why = "; ".join(f"{len(names):,} left out: {kind}" for kind, names in reasons.items())
        raise DataError(
            f"No row is left to score ({why}). For data without labels, use `fedad predict`."
        )
    if data.columns.role:
        if not len(tested := np.flatnonzero(manifest.rows["role"] == "test")):
            raise DataError(f"No row has the role test in the column {data.columns.role}.")
        only = Note(f"Only the rows that {data.columns.role} marks as test are scored.")
        manifest = replace(subset(manifest, tested), notes=(*manifest.notes, only))
    if classes:
        spelled = {cells.fold(name): name for name in classes}
        rows = manifest.rows.assign(label=manifest.rows["label"].map(cells.fold).map(spelled))
        manifest = replace(manifest, rows=rows, classes=classes)
    notes = [note for note in manifest.notes if UNUSED_SPLIT not in note]  # nothing is split here
    return replace(manifest, notes=(*notes, *_new_categories(manifest, data, encoder)))


def scorable(manifest: Manifest, config: Config, seen: Sequence[SeenPeople]) -> Scorable:
    """Decode the people whom at least one model has not met, by ID or by an identical image."""
    subjects = manifest.rows["subject"]
    blank = [""] * len(subjects)
    by_id = np.array([own.roles(subjects.tolist(), blank) for own in seen]) != ""
    kept = np.flatnonzero(~by_id.all(axis=0))  # first, so that the others are never decoded
    dataset = _decode(manifest, kept, config, len(subjects))
    known = by_id[:, kept]
    for row, own in zip(known, seen, strict=True):
        copies = pd.Series(own.roles([""] * len(kept), dataset.fingerprints)) != ""
        row |= copies.groupby(subjects.to_numpy()[kept]).transform("any").to_numpy()
    if (gone := known.all(axis=0)).any():
        dataset = _decode(manifest, kept[~gone], config, len(subjects))
    said = "Left out, since {} trained or validated the model"
    groups = {
        said.format("people with these IDs"): set(subjects[by_id.all(axis=0)]),
        said.format("identical images of these people"): set(subjects.iloc[kept[gone]]),
    }
    notes = [Note(text, people, important=True) for text, people in groups.items() if people]
    present = set(dataset.manifest.rows["label"])
    if absent := [name for name in manifest.classes if name not in present]:
        text = f"Nobody has the label {some(absent)}, so the scores that need it are undefined."
        notes.append(Note(text, important=True))
    return Scorable(dataset, ~known[:, ~gone], notes, sum(map(len, groups.values())))


def _decode(manifest: Manifest, rows: np.ndarray, config: Config, total: int) -> datasets.Dataset:
    if not len(rows):
        raise DataError(
            f"All {total:,} rows are of people who trained or validated the model, by their ID or "
            "by an identical image, so nobody is left to score. If these are other people with "
            "the same IDs, change the IDs."
        )

    def all_tested(own: Manifest, *_: object) -> Cohort:
        return Cohort(own.rows.drop(columns="role").assign(role="test", client=""), ("",))

    as_given = msgspec.structs.replace(config, withhold=())
    return datasets.build(subset(manifest, rows), as_given, all_tested)


def _columns(config: Config, typed: Collection[str], trained: Columns) -> Columns:
    """The typed names of columns. As in `predict`, a table's others are the run's or the usual."""
    data, names = config.data, dict[str, Any]()
    if not CHOOSE_SOURCE.intersection(typed):
        names["role"] = None  # the run's own split, which another table need not have
    if data.name == "table" and data.table and "experiment" not in typed:
        expected = [*data.column_names, *filter(None, trained.images), trained.label]
        table = tables.read_table(Path(data.table), expected)
        for job in ("subject", "site", "label", "time"):
            name = getattr(trained, job)
            names[job] = name if name and name in table else getattr(_USUAL, job)
        own = len(trained.images) > 1 or trained.images[0] in table
        usual = "image" if config.backbone.networks or "image" in table else None
        names["image"] = trained.image if own and trained.image else usual
    # Any number would pass for the target, so only the user may name another column for it.
    if config.task == "regression" and data.name != "folder":
        names["label"] = trained.label
    names = {job: name for job, name in names.items() if f"data.columns.{job}" not in typed}
    columns = msgspec.structs.replace(data.columns, **names)
    return columns.for_model(trained) if config.backbone.networks else columns


def _for_model(
    data: Data,
    typed: Collection[str],
    trained: Data,
    classes: tuple[str, ...],
    encoder: TableEncoder | None,
) -> Data:
    columns = encoder.columns if encoder else ()
    if encoder and encoder.optional and "data.features" in typed and not data.features:
        columns = ()
    elif "data.features" in typed and encoder:
        listed = [n for n in columns if any(matches(pattern, n) for pattern in data.features)]
        extra = [p for p in data.features if not any(matches(p, name) for name in columns)]
        if extra or len(listed) < len(columns):
            raise ConfigError(f"The model reads {some(columns)}: leave out data.features.")
    known = set(map(cells.fold, classes))
    foreign = [name for name in data.class_names if cells.fold(cells.code(name)) not in known]
    if foreign and classes and "data.classes" in typed:
        raise DataError(
            f"data.classes lists {some(foreign)}, and the model knows only {', '.join(classes)}."
        )
    chosen = data.classes if "data.classes" in typed else classes or None
    return msgspec.structs.replace(
        data,
        classes=chosen,
        features=columns,
        categorical=tuple(name for name in columns if encoder and name not in encoder.numeric),
        missing=data.missing if "data.missing" in typed else (*trained.missing, *data.missing),
    )


def _new_categories(manifest: Manifest, data: Data, encoder: TableEncoder | None) -> list[Note]:
    source = Path(data.table or manifest.root)
    return [
        note
        for feature in (encoder.features if encoder else ())
        if isinstance(feature, Category) and feature.name in manifest.features
        for note in unseen_categories(feature, manifest.features[feature.name], source)
    ]
