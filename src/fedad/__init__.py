"""Federated and split learning on medical images.

Each function does what the command of its name does, and takes the same `key=value` overrides,
as strings or as keywords:

    run = fedad.train("data.table=scans.csv", data="table", backbone="resnet18", clients=7)

`backbone`, `agg`, `loss` and `data` also take your own object, class or function.

Paths are strings or path objects, and a `Run` serves as the path of its folder. `allow` lists
the modules, or the objects, of your own that a stored run may use.

Failures are raised as `fedad.errors.FedadError`.
"""

# Imports are inside the functions, so that `fedad --help` does not wait for torch or pandas.
from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING

from fedad.audit import DECODER_STEPS
from fedad.audit.speeds import Speeds
from fedad.files import user_path

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable
    from pathlib import Path

    from pandas import DataFrame

    from fedad.audit.findings import Findings
    from fedad.config import Config
    from fedad.data.manifest import Manifest
    from fedad.data.prepare import Prepared
    from fedad.results.report import Report
    from fedad.results.run import Run
    from fedad.training.aggregator import Aggregator, ClientContext, ServerContext

__version__ = "0.2.0"
__all__ = [
    "Aggregator",
    "ClientContext",
    "Manifest",
    "Run",
    "ServerContext",
    "audit_leakage",
    "audit_membership",
    "audit_privacy",
    "cuts",
    "evaluate",
    "export",
    "predict",
    "prepare",
    "report",
    "sweep",
    "test",
    "train",
]
_CLASSES = {
    "Aggregator": "fedad.training.aggregator",
    "ClientContext": "fedad.training.aggregator",
    "ServerContext": "fedad.training.aggregator",
    "Manifest": "fedad.data.manifest",
    "Run": "fedad.results.run",
}


def train(*overrides: str, **settings: object) -> Run:
    """Train and test one model. A finished run is returned as it is; an unfinished one resumes."""
    from fedad.config.validate import check_output_dir

    config = _load(overrides, settings)
    check_output_dir(config)
    from fedad import pipeline

    return pipeline.run(config)


def sweep(*overrides: str, **settings: object) -> list[Run]:
    """Train every combination, as in `sweep(agg=["fedavg", "fedprox"], seed=range(3))`.

    If some jobs fail, the others still run, and then a `RunError` lists the failures.
    """
    from fedad.config.load import load_sweep

    plan = load_sweep(overrides, settings)
    from fedad import sweeps

    return sweeps.run(plan)


def test(
    runs: str | PathLike[str] | Iterable[str | PathLike[str]],
    *overrides: str,
    select: str | None = None,
    allow: Collection[object] = (),
    **settings: object,
) -> list[Run]:
    """Score the test people of runs trained with `search=True`, without training again.

    Of a folder of runs, it tests the configuration with the best validation score by `select`.
    """
    from fedad.sweeps import chosen

    return chosen.test(_paths(runs), overrides, settings, select, allow)


def evaluate(
    runs: str | PathLike[str] | Iterable[str | PathLike[str]],
    *overrides: str,
    client: str | None = None,
    allow: Collection[object] = (),
    **settings: object,
) -> Run:
    """Score a run's model, or the ensemble of several, on labelled data, into `output_dir`.

    What it returns has the `result` and the `predictions`, and no model.
    """
    from fedad.prediction.evaluation import evaluate

    return evaluate(_paths(runs), overrides, settings, client, allow)


def prepare(
    *overrides: str,
    output: str | PathLike[str] | None = None,
    export: bool = False,
    **settings: object,
) -> Prepared:
    """Read, check and cache a data set, and print what was found. `export` saves its slices."""
    config = _load(overrides, settings)
    from fedad.data.prepare import prepare

    return prepare(config, output=_path(output), export=export)


def report(
    folder: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    by: str | list[str] = "",
    select: str | None = None,
) -> Report:
    """Write tables, figures and one HTML page for the runs under a folder.

    `by` names columns whose subgroups are scored, and `select` the validation measure that ranks
    configurations.
    """
    from fedad.results.report import report

    return report(folder, output, by=by, select=select)


def predict(
    run: str | PathLike[str],
    *files: str | PathLike[str],
    client: str | None = None,
    root: str | PathLike[str] | None = None,
    output: str | PathLike[str] | None = None,
    gradcam: str | PathLike[str] | None = None,
    device: str | None = None,
    allow: Collection[object] = (),
) -> DataFrame:
    """Predictions for images, folders of them, or the rows of one table.

    `root` is where a table's image paths start, and `client` whose model to use. The table is also
    written to `output`, and overlays to the folder `gradcam`.
    """
    from fedad.prediction import predict

    return predict(
        user_path(run),
        [user_path(file) for file in files],
        client=client,
        root=_path(root),
        output=_path(output),
        gradcam=_path(gradcam),
        device=device,
        allow=allow,
    )


def export(
    run: str | PathLike[str],
    output: str | PathLike[str],
    *,
    with_people: bool = False,
    allow: Collection[object] = (),
) -> Run:
    """Copy a finished run, with its frozen layers, to a folder that needs no other file."""
    from fedad.prediction.export import export
    from fedad.results.run import Run

    return export(Run.open(run), user_path(output), with_people, allow)


def cuts(
    *overrides: str,
    bandwidth: float = Speeds.bandwidth,
    latency: float = Speeds.latency,
    client_speed: float = Speeds.client_speed,
    server_speed: float = Speeds.server_speed,
    output: str | PathLike[str] | None = None,
    **settings: object,
) -> Findings:
    """What each split point costs the client. Speeds are in Mbit/s, ms and GFLOP/s."""
    speeds = Speeds(bandwidth, latency, client_speed, server_speed)
    config = _load(overrides, settings)
    from fedad.audit.cuts import compare

    return compare(config, speeds, _path(output))


def audit_privacy(
    run: str | PathLike[str],
    *overrides: str,
    steps: int = DECODER_STEPS,
    client: str | None = None,
    output: str | PathLike[str] | None = None,
    allow: Collection[object] = (),
    **settings: object,
) -> Findings:
    """How much of an image a server could restore at each cut of a finished run's model."""
    from fedad.audit import reopen
    from fedad.results.run import Run

    finished = Run.open(run)
    config = reopen.settings(finished, overrides, settings)
    from fedad.audit.privacy import audit

    return audit(finished, config, steps, client, _path(output), allow)


def audit_membership(
    run: str | PathLike[str],
    *overrides: str,
    client: str | None = None,
    output: str | PathLike[str] | None = None,
    allow: Collection[object] = (),
    **settings: object,
) -> Findings:
    """How well a finished run's model tells its training people from others."""
    from fedad.audit import reopen
    from fedad.results.run import Run

    finished = Run.open(run)
    config = reopen.settings(finished, overrides, settings)
    from fedad.audit.membership import audit

    return audit(finished, config, client, _path(output), allow)


def audit_leakage(*overrides: str, **settings: object) -> Findings:
    """Train split by person and by image, each with true and with shuffled labels."""
    config = _load(overrides, settings)
    from fedad.audit.leakage import audit

    return audit(config)


def _path(typed: str | PathLike[str] | None) -> Path | None:
    return user_path(typed) if typed else None


def _paths(typed: str | PathLike[str] | Iterable[str | PathLike[str]]) -> list[Path]:
    return [user_path(one) for one in ([typed] if isinstance(typed, str | PathLike) else typed)]


def _load(overrides: tuple[str, ...], settings: dict[str, object]) -> Config:
    from fedad.config import load

    return load(overrides, settings)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _CLASSES:
            raise AttributeError(f"module 'fedad' has no attribute {name!r}")
        return getattr(import_module(_CLASSES[name]), name)
