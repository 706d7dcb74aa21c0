"""Run FLamby's two tabular benchmarks from their original files, beside its published results.

It looks in and below each folder for UCI's four processed.*.data files (Fed-Heart-Disease), and
for FLamby's brca.csv with train_test_split.csv (Fed-TCGA-BRCA), and runs those that it finds.

examples:
  python scripts/flamby.py heart-uci brca-flamby
  python scripts/flamby.py heart-uci privacy.epsilon=1
  python scripts/flamby.py brca-flamby agg=ridge --seeds 10 output_dir=runs/mine
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import reproduce
from sklearn.model_selection import train_test_split

import fedad
from fedad.errors import DataError, FedadError
from fedad.files import Outputs, user_path, write_outputs
from fedad.results import wording
from fedad.results.estimates import Estimates
from fedad.results.report.configuration import Configuration
from fedad.results.report.runs import ScoredRun

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
HEART_FEATURES = ["age", "sex", "chest_pain", "blood_pressure", "cholesterol", "high_sugar"]
HEART_FEATURES += ["ecg", "max_heart_rate", "exercise_angina", "st_depression"]
REGIONS = ("Northeast", "South", "West", "Midwest", "Europe", "Canada")
_NOT_FEATURES = ("subject", "site", "split", "label", "time")
_SETTINGS = ["data=table", "data.columns.image=null", "data.columns.role=split"]
_SETTINGS += ["partition=site", "backbone=mlp"]


def read_heart(folder: Path) -> pd.DataFrame:
    """The 740 people that FLamby keeps, in its split."""
    parts = []
    for site in HOSPITALS:
        raw = pd.read_csv(folder / f"processed.{site}.data", header=None, na_values="?")
        rows = raw[[*range(10), 13]].dropna().set_axis([*HEART_FEATURES, "label"], axis=1)
        ill = rows["label"] > 0
        stratify = ill if min(ill.sum(), (~ill).sum()) > 2 else None
        sizes = {"train_size": 0.66, "test_size": 1 - 0.66}
        _, test = train_test_split(rows.index, **sizes, random_state=43, stratify=stratify)
        parts.append(
            rows.assign(
                subject=[f"{site}-{line + 1:03}" for line in rows.index],
                site=site,
                split=np.where(rows.index.isin(test), "test", "train"),
                label=np.where(ill, "disease", "healthy"),
            )
        )
    return pd.concat(parts, ignore_index=True)


def read_brca(folder: Path) -> pd.DataFrame:
    """The 1,088 people to whom FLamby gives a region, in its split."""
    roles = pd.read_csv(folder / "train_test_split.csv")
    rows = pd.read_csv(folder / "brca.csv").merge(roles[["pid", "fold2"]], on="pid")
    split, region = rows.pop("fold2").str.split("_", expand=True).to_numpy().T
    rows = rows.rename(columns={"pid": "subject", "E": "label", "T": "time"})
    return rows.assign(site=np.array(REGIONS)[region.astype(int)], split=split)


@dataclass(frozen=True)
class Benchmark:
    name: str
    file: str  # by which its folder is found
    read: Callable[[Path], pd.DataFrame]
    metric: str
    settings: tuple[str, ...]


BENCHMARKS = (
    Benchmark(
        "heart",
        "processed.cleveland.data",
        read_heart,
        "accuracy",
        ("data.classes=[healthy,disease]", "data.categorical=[chest_pain,ecg]"),
    ),
    Benchmark(
        "brca",
        "train_test_split.csv",
        read_brca,
        "c_index",
        ("task=survival", "data.columns.time=time"),
    ),
)


def train(
    benchmark: Benchmark, folder: Path, typed: Sequence[str], seeds: int, output: Path
) -> list[fedad.Run]:
    """A run for each seed, federated by site. What the user `typed` wins."""
    try:
        rows = benchmark.read(folder)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"{folder} does not hold FLamby's {benchmark.name} files: {error}"
        ) from None
    table = f"{benchmark.name}.csv"
    write_outputs(Outputs(output, "flamby", {table: rows.to_csv(index=False)}, keep_earlier=True))
    own = dict(word.split("=", 1) for word in [*_SETTINGS, *benchmark.settings, *typed])
    places: dict[str, object] = {
        "data.table": str(output / table),
        "output_dir": str(output / benchmark.name),
    }
    places |= {"data.features": [name for name in rows if name not in _NOT_FEATURES]}
    words = ["=".join(pair) for pair in own.items() if pair[0] != "output_dir"]
    defaults = {
        key: value for key, value in places.items() if key not in own or key == "output_dir"
    }
    return [fedad.train(*words, **defaults, seed=seed) for seed in range(seeds)]


def compare(benchmark: Benchmark, runs: Sequence[fedad.Run]) -> Iterator[dict[str, object]]:
    """A row for each published figure. Without FLamby's predictions, no test is paired."""
    ours, metric = Configuration([ScoredRun.read(run) for run in runs]), benchmark.metric
    sites = [site.main for site in ours.sites.values()]
    scores = {
        "mean over sites": Estimates.mean(sites, [1] * len(sites), ours.main.people),
        "pooled": ours.main,
    }
    epsilon = (runs[0].config.get("privacy") or {}).get("epsilon")
    published = [
        row
        for row in reproduce.published("flamby")
        if (row["benchmark"], float(row["epsilon"] or 0)) == (benchmark.name, epsilon or 0)
    ]
    for kind, score in scores.items():
        low, high = score.interval(metric) or (np.nan, np.nan)
        found = {"benchmark": benchmark.name, "epsilon": epsilon, "metric": metric, "test": kind}
        found |= {"fedad": score.scores[metric], "low": low, "high": high}
        claims = {row["method"]: float(row[kind]) for row in published if row[kind]}
        for method, value in claims.items():
            verdict = "higher" if low > value else "lower" if high < value else "within noise"
            yield found | {"flamby_method": method, "flamby": value, "difference": verdict}
        if not claims:
            yield found | {"flamby_method": "none published", "flamby": None, "difference": ""}


def describe(table: pd.DataFrame, seeds: int) -> str:
    shown = table[["benchmark", "metric", "test"]].assign(
        fedad=[wording.estimate(row.fedad, (row.low, row.high)) for row in table.itertuples()],
        FLamby=table["flamby"].map(lambda value: "" if pd.isna(value) else f"{value:.3f}"),
        method=table["flamby_method"],
        difference=table["difference"],
    )
    return (
        f"{shown.to_string(index=False)}\n\nMeans of {wording.count(seeds, 'seed')}, with 95 % "
        "intervals over the test people. A published value inside the interval is within noise."
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "words", nargs="+", metavar="FOLDER, key=value", help="then any settings of `fedad train`"
    )
    parser.add_argument("--seeds", type=int, default=5, help="how many (default: 5)")
    arguments = parser.parse_intermixed_args(argv)
    typed = [word for word in arguments.words if "=" in word]
    settings = dict(word.split("=", 1) for word in typed)
    if "seed" in settings or arguments.seeds < 1:
        parser.error("the seeds run from 0: give their number, as in --seeds 5")
    folders = [user_path(word) for word in arguments.words if word not in typed]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        parser.error(f"{absent[0]} is not a folder")
    found = {
        benchmark: files[0].parent
        for benchmark in BENCHMARKS
        if (files := [file for folder in folders for file in sorted(folder.rglob(benchmark.file))])
    }
    if not found:
        parser.error(f"name a folder that holds {' or '.join(one.file for one in BENCHMARKS)}")
    output = user_path(settings.get("output_dir", "runs/flamby"))
    try:
        table = pd.DataFrame(
            row
            for benchmark, folder in found.items()
            for row in compare(benchmark, train(benchmark, folder, typed, arguments.seeds, output))
        )
        text = table.to_csv(index=False, float_format="%.4f")
        write_outputs(Outputs(output, "flamby", {"comparison.csv": text}, keep_earlier=True))
    except FedadError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    print(f"\n{describe(table, arguments.seeds)}\nTable: {output / 'comparison.csv'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
