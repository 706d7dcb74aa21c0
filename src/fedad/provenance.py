"""What makes a run the same run, and what its folder records about how it was made."""

import ast
import hashlib
import platform
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from fedad import plugins
from fedad.config import STAGES, Config, identity
from fedad.data import train_overlap
from fedad.data.cache import cache_root
from fedad.data.dataset import Dataset
from fedad.data.train_overlap import SeenPeople
from fedad.errors import DataError
from fedad.files import user_path
from fedad.models import weights
from fedad.notes import Note
from fedad.results import schema
from fedad.results.recorder import write_table
from fedad.results.run import Run
from fedad.seeds import digest
from fedad.training.hardware import Hardware

_LIBRARIES = ("fedad", "torch", "timm", "numpy")
_MOVED = "Earlier rounds ran on"
# All other code may change a stored result, and so a new module counts until it is listed here.
# What readers and splits decide is in the data's key, and what `config` decides is in the settings.
_NOT_COMPUTING = (
    "__*.py",
    "audit/*",
    "cli/*",
    "config/*",
    "console.py",
    "data/contact_sheet.py",
    "data/overview.py",
    "data/prepare.py",
    "data/sources/*",
    "prediction/*",
    "results/report/*",
    "results/summary.py",
    "results/wording.py",
    "sweeps/*",
)


def run_folder(config: Config, data_key: str, clients: int, prefix: str = "") -> Path:
    """Where a run belongs. Other settings, data or code give another folder."""
    words = [
        prefix,
        config.data.name,
        config.backbone.name,
        str(config.agg["name"]) if config.setting == "federated" else config.setting,
        f"c{clients}-b{config.batch_size}-s{config.seed}",
        "" if config.fold is None else f"f{config.fold}",
        digest(run_identity(config, data_key, clients), code_digest(config))[:10],
    ]
    return Path(config.output_dir) / re.sub(r"[^\w.-]", "_", "-".join(filter(None, words)))


def run_identity(config: Config, data_key: str, clients: int) -> str:
    """A hash of the settings and the data. Files count by their content, wherever they lie."""
    settings: dict[str, Any] = identity(config) | {"data": data_key, "clients": clients}
    settings["backbone"]["weights"] = weights.identify(config.backbone)
    for place in ("output_dir", "cache_dir", "roles_from"):  # the roles are in the data's key
        settings.pop(place, None)
    settings.pop("search", None)  # testing a run of a search leaves it the same run
    return digest(settings)


def code_digest(config: Config) -> str:
    """A hash of fedad's computing code, and of the user's code that `config` names."""
    return _with_source(plugins.code_digest(identity(config)))


def _with_source(users_code: str | None) -> str:
    return digest(source_digest(Path(__file__).parent), users_code)


@cache
def source_digest(package: Path) -> str:
    """Comments, docstrings and layout do not count, and nor does the version of Python."""
    hashed = hashlib.sha256()
    skipped = {file for pattern in _NOT_COMPUTING for file in package.glob(pattern)}
    for file in sorted(set(package.rglob("*.py")) - skipped, key=Path.as_posix):
        hashed.update("\0".join(_tokens(ast.parse(file.read_bytes()))).encode())
    return hashed.hexdigest()


def _tokens(tree: ast.AST) -> Iterator[str]:
    """Unlike `ast.dump`, this skips empty fields, of which each Python release adds some."""
    pending: list[object] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.AST):
            yield type(node).__name__
            for name, value in ast.iter_fields(node):
                if value is not None and value != []:
                    pending += (value, name)
        elif isinstance(node, list):
            kept = [item for item in node if not _is_docstring(item)]
            pending += (*kept, len(kept))
        else:
            yield repr(node)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def warm_start(config: Config, dataset: Dataset, refuse: bool = True) -> SeenPeople | None:
    """Whom the starting weights have met, if they are a file. Refuses weights that would leak."""
    typed = config.backbone.weights
    if not str(weights.identify(config.backbone)).startswith("sha256:"):
        return None
    seen = train_overlap.seen_by_file(
        user_path(typed), cache_root(config.cache_dir), Path(config.output_dir)
    )
    if refuse:
        train_overlap.require_unseen(seen, dataset.table, typed)
    return seen


def remember_people(cache_dir: str | None, run: Run, exported: Run | None = None) -> None:
    """Let `warm_start` recognise copies of a finished run's models, or of those `exported`."""
    with suppress(OSError, DataError):  # without this record, a run that starts from a copy says so
        train_overlap.remember(run, (exported or run).model_files, cache_root(cache_dir))


def setup_facts(config: Config, hardware: Hardware) -> dict[str, Any]:
    """The keys of `result.json` that the settings and this computer decide."""
    backbone = config.backbone
    files = {"data.table": config.data.table, "data.root": config.data.root}
    files |= {"backbone.weights": backbone.weights, "roles_from": config.roles_from}
    named = plugins.user_targets(identity(config))
    targets = {key: plugins.display_name(target) for key, target in named.items()}
    return {
        "weights": weights.identify(backbone),
        "pretrained": backbone.weights != "none" if backbone.networks else None,
        "typed": {key: typed for key, typed in files.items() if typed} | targets,
        "code": code_digest(config),
        **({"fedad_code": _with_source(None)} if targets else {}),
        "device": hardware.name,
        "precision": hardware.precision,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
    }


def data_facts(config: Config, dataset: Dataset, seen: SeenPeople | None) -> dict[str, Any]:
    """The keys of `result.json` that describe a simulation's data, and its `warm_start`."""
    table = dataset.table
    kinds, covariates_id = _covariates(table)
    start = seen and {"people": seen.people["subject"].nunique(), "known": seen.complete}
    return {
        **({"warm_start": start} if start else {}),
        "identity": run_identity(config, dataset.key, len(dataset.cohort.training_clients)),
        "synthetic": dataset.manifest.synthetic,
        "data": {
            "id": dataset.id,
            "test_id": dataset.test_id,
            "key": dataset.key,
            "features": dataset.features_id,
            "people": table["subject"].nunique(),
            "scans": len(table),
            "covariates": kinds,
        },
        "covariates_id": covariates_id,
    }


def update_covariates(run: Run, dataset: Dataset) -> Run:
    """Give a finished run the table's present covariates, which change its report but no score."""
    kinds, covariates_id = _covariates(dataset.table)
    if run.result.get("covariates_id") == covariates_id:
        return run
    write_table(run.path / "cohort.csv", dataset.table)
    changes = {"data": run.result["data"] | {"covariates": kinds}, "covariates_id": covariates_id}
    schema.write(run.path, {**run.result, **changes, "notes": run.notes})
    return Run(run.path)


def _covariates(cohort: pd.DataFrame) -> tuple[dict[str, str], str]:
    """The kind of each covariate in `cohort.csv`, and a hash of their values."""
    covariates = cohort.iloc[:, cohort.columns.get_loc("fingerprint") + 1 :]
    kinds = {
        name: "number" if pd.api.types.is_numeric_dtype(column) else "category"
        for name, column in covariates.items()
    }
    return kinds, digest(covariates.to_json(orient="split", index=False))


def notes(config: Config, facts: dict[str, Any], earlier: Run) -> list[Note]:
    """What a reader would otherwise wrongly assume about this run."""
    backbone, found = config.backbone, []
    norms = (backbone.networks and backbone.frozen != STAGES) or (
        backbone.reads_table and backbone.table.batch_norm
    )
    if config.agg["name"] == "fedbn" and not norms:
        found.append(Note("This model trains no BatchNorm layer, so FedBN equals FedAvg."))
    from_file = str(facts["weights"]).startswith("sha256:")
    if from_file and not facts.get("warm_start", {}).get("known"):
        text = (
            "It is unknown who trained the starting weights (backbone.weights), so an overlap with "
            "the test people cannot be ruled out. If there is one, the scores are too high."
        )
        found.append(Note(text, important=True))
    with suppress(DataError):  # a damaged run is made anew
        if earlier.status not in ("missing", "finished") and earlier.history is not None:
            before, now = (f"{f['device']} in {f['precision']}" for f in (earlier.result, facts))
            found += [note for note in earlier.notes if note.startswith(_MOVED)]
            if before != now:
                found.append(Note(f"{_MOVED} {before}."))
    return found


def seconds(started: float, history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The time since `started` on `time.perf_counter`, and the part of it spent in rounds."""
    return {
        "total": time.perf_counter() - started,
        "training": sum(row["seconds"] for row in history),
    }


def outcome_facts(history: Sequence[dict[str, Any]], best_round: int) -> dict[str, Any]:
    best = history[best_round - 1]
    return {
        "best_round": best_round,
        "rounds": len(history),
        "validation": {k.removeprefix("val_"): v for k, v in best.items() if k.startswith("val_")},
    }
