"""The keys of `result.json`, and the one place that writes and reads it.

To store something new, add its key here. A key that readers may lack needs no new `FORMAT`; a
changed meaning does, with a step in `migration.py`. Keys that are not listed here are kept.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Required, TypedDict, cast

import msgspec

from fedad.errors import DataError
from fedad.files import atomic
from fedad.results import migration

FORMAT = 2
FILE = "result.json"

Scores = dict[str, float | None]  # by metric, such as auc or mae; None where undefined
Intervals = dict[str, list[float] | None]  # [low, high] by metric


class Assessment(TypedDict, total=False):
    """The scores of some test people."""

    people: int | None
    scans: int | None
    test: Scores
    intervals: Intervals


class Within(Assessment, total=False):
    """The scores among people of the same site and client, on which verdicts rest."""

    by: str  # what was held fixed, such as "site"; empty if nothing was
    p: float  # two-sided, against chance; 1 for a score below chance


class Outcome(TypedDict, total=False):
    """How a round loop ended."""

    best_round: int | None
    rounds: int | None
    validation: Scores | None  # before any threshold or recalibration
    threshold: float
    recalibration: list[list[float]]  # slopes and intercepts, on the log-odds


class DataFacts(TypedDict, total=False):
    id: str
    test_id: str
    key: str
    features: str | None
    people: int | None
    scans: int | None
    covariates: dict[str, Literal["number", "category"]]


class StoredNote(TypedDict):
    """The fields of a `fedad.notes.Note`."""

    text: str
    names: list[str]
    total: int
    important: bool


class WarmStart(TypedDict):
    people: int  # who trained or selected the starting weights
    known: bool  # False if there may have been others


class Evaluation(TypedDict):
    """What `fedad evaluate` scored, and on whom."""

    runs: list[str]  # the names of their folders
    client: str | None
    source: str
    left_out: int  # people whom every model has met
    partly_met: int  # people who are scored by only some of the models
    known: bool  # False if the models may have met others too


class Release(TypedDict):
    """The fields of a `fedad.privacy.accounting.Release`."""

    role: str
    noise_multiplier: float
    steps: int
    sample_rate: float


class PrivacyFacts(TypedDict, total=False):
    unit: str
    epsilon: float  # as spent
    delta: float
    releases: dict[str, Release]
    test: Scores  # as the sites released them
    test_noise: dict[str, float]  # the standard deviation that noise gives each of those


class Result(Assessment, Outcome, total=False):
    format: Required[int]
    status: Required[Literal["running", "finished", "failed", "interrupted"]]
    error: str

    task: Literal["classification", "regression", "survival"]  # absent means classification
    horizon: float | None  # of survival: the time by which risks are stated
    events: int  # of survival: among the test scans
    classes: list[str]
    majority: str | None
    baseline: Scores
    site_baseline: Scores
    client_baseline: Scores
    within: Within
    per_class: dict[str, Assessment]
    per_person: Assessment
    confusion: list[list[int]]
    clients: dict[str, Assessment]
    sites: dict[str, Assessment]
    loops: dict[str, Outcome]

    data: DataFacts
    synthetic: bool
    pretrained: bool | None
    weights: str | None
    warm_start: WarmStart
    typed: dict[str, str]  # the names of the files and the code that the user gave, by setting
    notes: list[str]
    note_details: list[StoredNote]
    audit: str
    search: bool  # such a run has no `test` until `fedad test`
    evaluation: Evaluation  # such a folder holds no model
    privacy: PrivacyFacts
    personal: bool  # whether clients have models of their own
    deployed: bool
    roles_by_id: bool  # drawn from each person's ID alone, and so not stratified
    masked: bool  # whether the server saw only sums over the sites
    absent: dict[str, list[int]]

    identity: str  # a hash of the settings and the data
    code: str  # a hash of the source code that computed the result
    fedad_code: str  # with code of the user's: what `code` would be without it
    covariates_id: str  # a hash of the covariates in `cohort.csv`
    files: dict[str, int]  # the size of each table and model, once finished
    device: str
    precision: str
    versions: dict[str, str]
    seconds: dict[str, float]


def write(folder: Path, result: Mapping[str, Any]) -> None:
    """Store `result`, whose `notes` are `Note`s and whose numbers may be NumPy's."""
    notes = result.get("notes", ())
    stored = {"format": FORMAT, **result}
    stored |= {"notes": [str(note) for note in notes], "note_details": migration.details(notes)}
    if result["status"] == "finished":
        files = [*folder.glob("*.csv"), *model_files(folder)]
        stored["files"] = {
            f.relative_to(folder).as_posix(): f.stat().st_size for f in sorted(files)
        }
    encoded = msgspec.json.encode(stored, enc_hook=lambda value: value.tolist())
    with atomic(folder / FILE) as scratch:
        scratch.write_bytes(msgspec.json.format(encoded) + b"\n")


def read(stored: dict[str, Any], path: Path) -> Result:
    """Check what was decoded from `path`, and bring it to today's format."""
    found = stored.get("format")
    if isinstance(found, int) and found not in (1, FORMAT):
        raise DataError(
            f"{path} has format {found}, and this version of fedad reads formats 1 and {FORMAT}: "
            "use the version that wrote it"
        )
    try:
        msgspec.convert(stored, Result)
    except msgspec.ValidationError as error:
        raise DataError(f"{path} is damaged: {error}") from None
    if stored["status"] == "finished" and not stored.keys() & {"test", "validation", "loops"}:
        raise DataError(f"{path} is damaged: it has no scores")
    return cast(Result, migration.from_format_1(stored) if found == 1 else stored)


def model_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("model.safetensors"), *folder.glob("clients/[0-9]*.safetensors")])
