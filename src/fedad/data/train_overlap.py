"""Whom a model has met, since it predicts them too well.

A model file says nothing about people, not even in hashes: IDs are few enough to try them all,
and the file is made to be shared. The people are in its run's folder. So that a copy of the file
can be traced once that folder is gone, they are also listed in this user's cache.
"""

import glob
import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError, safe_open

from fedad.data.holdout import ROLES
from fedad.data.people import loose_id
from fedad.data.pixels import each_file
from fedad.errors import DataError
from fedad.files import atomic, user_path
from fedad.notes import some
from fedad.results.run import Run
from fedad.seeds import digest

_COLUMNS = ["subject", "fingerprint", "role"]


@dataclass(frozen=True)
class SeenPeople:
    """The people who trained a model (`role` is train) or selected it (val).

    `people` has the columns `subject, fingerprint, role`, and includes those of every run that the
    model was started from. Without `complete`, the model may have met others too.
    """

    people: pd.DataFrame
    complete: bool

    def roles(self, subjects: Sequence[str], fingerprints: Sequence[str]) -> list[str]:
        """For each row, "train", "val" or, for somebody whom the model is not known to know, ""."""
        return roles_in(self.people, subjects, fingerprints)


def seen_by_run(run: Run, client: str | None = None) -> SeenPeople:
    """Whom a run's model has met. An isolated `client`'s has met only its own people."""
    parts = []
    if start := run.result.get("warm_start"):
        listed = run.inherited
        parts = [_trace_start(run) if listed is None else SeenPeople(listed, start["known"])]
    if (cohort := stored_roles(run)) is None:
        return _union([*parts, _unknown()])
    if client is not None and run.config.get("setting") == "isolated":
        cohort = cohort[cohort["client"] == client]
    return _union([*parts, SeenPeople(cohort.loc[cohort["role"] != "test", _COLUMNS], True)])


def seen_by_file(path: Path, cache: Path | None = None, search: Path | None = None) -> SeenPeople:
    """Whom a weights file has met: by its run's folder, the `cache`, or its twin below `search`."""
    client, content, real = _owner(path), _sha256(path), path.resolve()
    found = [_unknown()]
    with suppress(DataError):
        run = Run(real.parents[1] if real.parent.name == "clients" else real.parent)
        if run.status != "missing" and _is_model_of(run, real):
            found.append(seen_by_run(run, client))
    if cache and (record := cache / "people" / f"{content}.txt").is_file():
        with suppress(OSError, ValueError):
            stored = json.loads(record.with_name(record.read_text()).read_bytes())
            found.append(
                SeenPeople(pd.DataFrame(stored["people"], columns=_COLUMNS), stored["complete"])
            )
    if search and not any(seen.complete for seen in found):
        size = path.stat().st_size
        for run in Run.find(search):
            if any(f.stat().st_size == size and _sha256(f) == content for f in run.model_files):
                with suppress(DataError):
                    found.append(seen_by_run(run, client))
    return SeenPeople(_union(found).people, any(seen.complete for seen in found))


def seen_on_this_computer(run: Run, client: str | None, cache: Path, outputs: Path) -> SeenPeople:
    """`seen_by_run`, and what this computer knows of a run that does not list its people.

    The `cache` lists those of a model that was trained or exported here. A deployed site keeps its
    own in RUN-at-SITE, which is looked for beside the run and in `outputs`.
    """
    if run.cohort is not None or not run.model_files:
        return seen_by_run(run, client)
    files = [file for file in run.model_files if client and _owner(file) == client]
    parts = [seen_by_file(file, cache) for file in files or run.model_files]
    real = run.path.resolve()
    for parent in {real.parent, outputs.resolve()}:
        for folder in sorted(parent.glob(f"{glob.escape(real.name)}-at-*")):
            if (cohort := stored_roles(Run(folder))) is not None:
                parts.append(SeenPeople(cohort[cohort["role"] != "test"], True))
    return _union(parts)


def stored_roles(run: Run) -> pd.DataFrame | None:
    """A run's `cohort.csv`, checked to say who had which role. None if the run has none."""
    if (cohort := run.cohort) is None:
        return None
    if lacking := {*_COLUMNS, "client"} - set(cohort.columns):
        raise DataError(f"The run's cohort.csv has no column {min(lacking)}: restore or remove it.")
    if unknown := set(cohort["role"]) - set(ROLES):
        raise DataError(f"{run.path / 'cohort.csv'} has the unknown role '{min(unknown)}'.")
    return cohort


def remember(run: Run, files: Sequence[Path], cache: Path) -> None:
    """List a finished run's people in the cache, under the hash of each of its model `files`."""
    isolated = run.config.get("setting") == "isolated"
    lists: dict[str | None, str] = {}
    for file in files:
        client = _owner(file) if isolated else None
        if client not in lists:
            seen = seen_by_run(run, client)
            content = json.dumps(
                {"people": seen.people.to_numpy().tolist(), "complete": seen.complete}
            )
            lists[client] = f"{digest(content)}.json"
            _write_private(cache / "people" / lists[client], content)
        _write_private(cache / "people" / f"{_sha256(file)}.txt", lists[client])


def require_unseen(seen: SeenPeople, cohort: pd.DataFrame, weights: str) -> None:
    """Refuse to start from weights that know the people who would judge the new model.

    `cohort` has the new run's `subject, fingerprint, role`.
    """
    earlier = pd.Series(seen.roles(cohort["subject"].tolist(), cohort["fingerprint"].tolist()))
    tested, validated = cohort["role"] == "test", cohort["role"] == "val"
    overlaps = {
        ("test", "trained"): tested & (earlier == "train"),
        ("test", "selected"): tested & (earlier == "val"),
        ("validation", "trained"): validated & (earlier == "train"),
    }
    problems = [
        f"{len(people)} of this run's {role} people {did} them: {some(people)}"
        for (role, did), rows in overlaps.items()
        if (people := set(cohort["subject"][rows]))
    ]
    if problems:
        advice = (
            "Add roles_from=RUN, the folder of the run that made the weights, so that everybody "
            "keeps their role. If these are other people with the same IDs, change the IDs."
        )
        heading = f"backbone.weights={weights} would make the scores too high"
        raise DataError.listing(heading, [*problems, advice])


def roles_in(
    known: pd.DataFrame, subjects: Sequence[str], fingerprints: Sequence[str]
) -> list[str]:
    """Each row's role in `known`, by ID or by identical image; "" if it is not there.

    Of several roles, the one nearest to training counts. An ID may be spelled otherwise, as `7`
    for `sub-007`, unless both spellings occur in `subjects` and so are two people.
    """
    codes = pd.Index(ROLES).get_indexer(known["role"])

    def first_role(keys: Iterable[str]) -> dict[str, int]:
        pairs = sorted(zip(keys, codes.tolist(), strict=True), reverse=True)
        return {key: code for key, code in pairs if key}

    present, none = set(subjects), len(ROLES)
    by_id, by_image = first_role(known["subject"]), dict[str, int]()
    for fingerprint, code in first_role(known["fingerprint"]).items():
        by_image |= {file: min(code, by_image.get(file, none)) for file in each_file(fingerprint)}
    by_loose_id = first_role("" if name in present else loose_id(name) for name in known["subject"])
    for name in present - by_id.keys():
        by_id[name] = by_loose_id.get(loose_id(name), none)
    return [
        (*ROLES, "")[min([by_id[subject], *(by_image.get(f, none) for f in each_file(own))])]
        for subject, own in zip(subjects, fingerprints, strict=True)
    ]


def _trace_start(run: Run) -> SeenPeople:
    """A run of format 1 did not list the people behind its starting weights, which may remain."""
    path = user_path(run.config["backbone"]["weights"])
    unchanged = path.is_file() and run.result.get("weights") == f"sha256:{_sha256(path)}"
    own = unchanged and run.path.resolve() in path.resolve().parents
    return seen_by_file(path) if unchanged and not own else _unknown()


def _is_model_of(run: Run, path: Path) -> bool:
    """Another file may have been put into the folder, or over one of its models."""
    name = path.relative_to(run.path.resolve()).as_posix()
    if "files" not in run.result:
        return name == "model.safetensors" or name.startswith("clients/")
    return run.result["files"].get(name) == path.stat().st_size


def _owner(path: Path) -> str | None:
    try:
        with safe_open(path, "np") as file:
            return json.loads((file.metadata() or {}).get("fedad", "{}")).get("client")
    except (OSError, SafetensorError):
        return None  # the code that loads the weights explains a file that it cannot read


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unknown() -> SeenPeople:
    return SeenPeople(pd.DataFrame(columns=_COLUMNS, dtype=str), False)


def _union(parts: Sequence[SeenPeople]) -> SeenPeople:
    people = pd.concat([part.people[_COLUMNS] for part in parts]).drop_duplicates()
    return SeenPeople(people.reset_index(drop=True), all(part.complete for part in parts))


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
