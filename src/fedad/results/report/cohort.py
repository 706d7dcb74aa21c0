"""Who is in the cohort ("Table 1"), and how the models do in each subgroup of it."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedad.errors import ConfigError
from fedad.results.bootstrap import FEWEST_PEOPLE
from fedad.results.report import tables
from fedad.results.report.compare import SIGNED
from fedad.results.report.configuration import Configuration
from fedad.results.report.runs import ScoredRun
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate, ReportTable, Row, Spread
from fedad.results.wording import natural

_IDENTIFYING = {"subject", "image", "fingerprint"}
_DEMOGRAPHICS = {"age", "sex", "gender", "ptgender", "m/f"}
_MOST_GROUPS = 20
_MOST_NUMBERS = 6  # a numeric column with more values is cut into thirds
_MISSING = "missing"


def columns(studies: Sequence[Study], typed: Sequence[str]) -> list[str]:
    """The stored columns that the user means. One that could identify people is refused."""
    names = [name.strip() for name in typed if name.strip()]
    stored = [own for study in studies for run in study.runs if (own := run.run.cohort) is not None]
    if names and not stored:
        raise ConfigError("--by needs a tested run that stores its people; deployed runs do not.")
    known = {name: own for own in stored for name in own if name not in _IDENTIFYING}
    found = []
    for name in names:
        matches = [name] if name in known else [k for k in known if k.lower() == name.lower()]
        if not matches:
            raise ConfigError(
                f"Cannot report by {name!r}. The runs' cohort.csv offers: "
                f"{', '.join(list(known)[:40])}. Runs of fedad 0.1.0 stored no further columns."
            )
        if not _groupable(known[matches[0]], matches[0]):
            raise ConfigError(f"Cannot report by {name!r}: too many of its values are different.")
        found.append(matches[0])
    return list(dict.fromkeys(found))


def table_one(study: Study, by: Sequence[str]) -> ReportTable:
    rows: list[Row] = []
    cohort = _cohort(study, by)
    if cohort is not None:
        wanted = [name for name in cohort if name in by or name.lower() in _DEMOGRAPHICS]
        described = [name for name in wanted if name != "site" and _groupable(cohort, name)]
        places = dict(list(cohort[cohort["site"] != ""].groupby("site")))
        shown = sorted(places, key=natural) if 1 < len(places) <= tables.MOST_SITES else []
        for site, own in [("All", cohort), *((name, places[name]) for name in shown)]:
            classes = [(name, own[own["label"] == name]) for name in study.facts.classes]
            for label, part in [("All", own), *classes]:
                row: Row = {"Site": site if shown else None, "Class": label if classes else None}
                people = part.drop_duplicates("subject")
                row |= {"People": len(people), "Scans": len(part)}
                for name in described if len(people) >= FEWEST_PEOPLE else []:
                    row |= _describe(name, people[name], cohort[name])
                rows.append(row)
    caption = (
        "The cohort by site and class. Other columns give the mean ± standard deviation, or a "
        f"count, at each person's first row, for {FEWEST_PEOPLE} people or more."
    )
    return study.table("cohort", caption, rows)


def subgroups(study: Study, one: Configuration, column: str) -> dict[str, Configuration]:
    """The configuration's runs, scored apart for each value or third of a column."""
    cohort = _cohort(study, [column])
    if cohort is None or column not in cohort or not _groupable(cohort, column):
        return {}
    edges = None
    if _continuous(cohort[column]):
        first = _numbers(cohort.drop_duplicates("subject")[column])
        edges = np.unique(first.quantile([1 / 3, 2 / 3], interpolation="higher"))

    def names(run: ScoredRun) -> np.ndarray:
        rows = run.run.cohort if column in _required(run.run.cohort) else cohort
        values = _required(rows).set_index(_scan_keys(_required(rows)))[column]
        return _group_names(values.reindex(_scan_keys(_required(run.run.predictions))), edges)

    groups = one.split(names)
    return {name: groups[name] for name in sorted(groups, key=_order)}


def subgroup_table(study: Study, by: Sequence[str]) -> ReportTable:
    scorer, rows = study.scorer, []
    for column in by:
        for one in study.featured:
            groups = {name: own.main for name, own in subgroups(study, one, column).items()}
            largest = max(groups.values(), key=lambda own: own.people, default=None)
            for name, own in groups.items():
                cells: Row = {"Column": column, "Group": name, "People": own.people}
                cells |= tables.scores(study, own, [n for n in scorer.subgroup if n in own.scores])
                for metric in reversed(scorer.tested):
                    title = f"{scorer.title(metric).replace('Balanced', 'Bal.')} gap"
                    if largest and own is not largest:
                        cells[title] = Estimate.of(own - largest, metric, SIGNED)
                rows.append(study.row(one, cells))
    caption = (
        "Test results in each subgroup, and its gap to the column's largest one. Brackets hold "
        "uncorrected 95 % intervals. A subgroup can differ in more than that column, such as site."
    )
    return study.table("subgroups", caption, rows)


def subgroup_findings(study: Study, by: Sequence[str]) -> Iterator[str]:
    """For each column, the ends of the chosen configuration's range."""
    name = study.scorer.tested[0]
    for column in by:
        groups = subgroups(study, study.choose(), column)
        if not groups:
            yield f"These runs do not store {column}, so they have no such subgroups."
        found = {g: Estimate.of(own.main, name) for g, own in groups.items()}
        if ranked := sorted((g for g in found if found[g].interval), key=lambda g: found[g].value):
            low, high = (f"{found[group]} for {group}" for group in (ranked[0], ranked[-1]))
            if low != high:
                yield f"By {column}, {study.scorer.noun(name)} goes from {low} to {high}."


def _cohort(study: Study, by: Sequence[str]) -> pd.DataFrame | None:
    """The stored cohort that says most about these people."""
    stored = [own for run in study.runs if (own := run.run.cohort) is not None]
    return max(stored, key=lambda own: (own.columns.isin(by).sum(), own.shape[1]), default=None)


def _required(rows: pd.DataFrame | None) -> pd.DataFrame:
    assert rows is not None  # ScoredRun.read has checked
    return rows


def _scan_keys(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([rows["subject"], rows.groupby("subject").cumcount()])


def _numbers(values: pd.Series) -> pd.Series:
    return pd.to_numeric(values, errors="coerce").astype(float)


def _continuous(values: pd.Series) -> bool:
    known = values[values.notna() & (values != "")]
    numeric = values.name not in ("site", "client", "label") and _numbers(known).notna().all()
    return bool(numeric) and known.nunique() > _MOST_NUMBERS


def _groupable(cohort: pd.DataFrame, name: str) -> bool:
    most = min(_MOST_GROUPS, cohort["subject"].nunique() // 2)
    return _continuous(cohort[name]) or cohort[name].nunique() <= most


def _group_names(values: pd.Series, edges: np.ndarray | None = None) -> np.ndarray:
    if edges is None:
        names = [f"{v:g}" if isinstance(v, float) else str(v) for v in values.tolist()]
    else:
        ends = [f"{edge:g}" for edge in edges]
        bands = [f"under {ends[0]}", f"{ends[0]} to under {ends[-1]}"][: len(ends)]
        bands.append(f"{ends[-1]} and over")
        names = [bands[band] for band in edges.searchsorted(_numbers(values), "right")]
    return np.where(values.isna() | (values == ""), _MISSING, names)


def _order(name: str) -> tuple:
    return name == _MISSING, not name.startswith("under "), natural(name)


def _describe(name: str, values: pd.Series, everybody: pd.Series) -> Row:
    if _continuous(everybody):
        numbers = _numbers(values)
        missing = int(numbers.isna().sum()) or None
        spread = Spread(numbers.mean(), numbers.std(), ".1f" if numbers.std() > 1 else ".3g")
        return {name: spread, f"{name}: {_MISSING}": missing}
    own = _group_names(values).tolist()
    groups = sorted(set(_group_names(everybody).tolist()), key=_order)
    return {f"{name}: {group}": own.count(group) for group in groups}
