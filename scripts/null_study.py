"""Train on random labels, and count the reports that claim anything.

Each report covers a new synthetic cohort, on which four methods are trained: centralized,
isolated, FedAvg and FedBN. Sites differ in their share of cases, and one feature gives the site
away, but within a site the labels are random. With --signal, another feature carries the label.

examples:
  python scripts/null_study.py
  python scripts/null_study.py --signal 1 --cohorts 2
"""

import argparse
import contextlib
import io
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedad import config, pipeline
from fedad.data.dataset import Loader
from fedad.results.report.effects import Analysis
from fedad.results.report.sections import key_findings
from fedad.results.report.study import collect

PEOPLE = 300
CASE_SHARES = np.array([0.2, 0.4, 0.6, 0.8])  # by site
PARTITIONS = {
    "iid": ["partition=iid"],
    "dirichlet": ["partition=dirichlet"],
    "site": ["partition=site"],
    "iid, no sites": ["partition=iid", "data.columns.site=null", "data.features=[x,y]"],
}
METHODS = ("setting=centralized", "setting=isolated", "agg=fedavg", "agg=fedbn")
DESIGNS = {
    "hold-out": [{"seed": 0}],
    "3 seeds": [{"seed": seed} for seed in range(3)],
    "5 folds": [{"fold": fold} for fold in range(5)],
}
SETTINGS = [
    *("data=table", "data.columns.image=null", "data.columns.site=site", "backbone=mlp"),
    *("data.features=[scanner,x,y]", "backbone.table.hidden=[8]", "backbone.table.batch_norm=true"),
    *("oversample=false", "lr=0.05", "rounds=4", "batch_size=64", "device=cpu", "precision=fp32"),
]


def cohort(seed: int, signal: float) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    site = random.integers(len(CASE_SHARES), size=PEOPLE)
    case = random.random(PEOPLE) < CASE_SHARES[site]
    return pd.DataFrame(
        {
            "subject": [f"P{seed}-{number}" for number in range(PEOPLE)],
            "label": np.where(case, "yes", "no"),
            "site": [f"site{number}" for number in site],
            "scanner": site,
            "x": random.normal(size=PEOPLE) + signal * case,
            "y": random.normal(size=PEOPLE),
        }
    )


def one_report(configs: list[config.Config], design: str) -> dict[str, bool | float]:
    loader = Loader()
    repeats = [replace(own, **repeat) for own in configs for repeat in DESIGNS[design]]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        runs = [pipeline.run(own, loader.load(own)) for own in repeats]
    (study,), _ = collect(runs)
    analysis = Analysis(study)
    text = " ".join(key_findings(study, analysis))
    verdicts = {comparison.verdict for _, _, comparison in analysis.pairs}
    above = "is above chance" in text
    differs = bool(verdicts & {"better", "worse", "mixed"}) or " than " in text
    across = study.choose().main.interval("auc")
    within = [one.within.interval("auc") for one in study.configurations]
    return {
        "any claim": above or differs,
        "above chance": above,
        "better or worse": differs,
        "AUC across sites excludes 0.5": bool(across and across[0] > 0.5),
        "intervals within sites hold 0.5": np.mean([i[0] <= 0.5 <= i[1] for i in within if i]),
    }


def _load(words: list[str]) -> config.Config:
    """A later value of a setting replaces an earlier one."""
    return config.load(list({word.partition("=")[0]: word for word in words}.values()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cohorts", type=int, default=10, help="for each partition and design")
    parser.add_argument("--signal", type=float, default=0, help="in standard deviations")
    arguments = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "synthetic.csv"
        common = [*SETTINGS, f"data.table={table}", f"cache_dir={folder}/cache"]
        configs = {
            name: [_load([*common, *words, method]) for method in METHODS]
            for name, words in PARTITIONS.items()
        }
        cases = product(range(arguments.cohorts), PARTITIONS, DESIGNS)
        for seed, (_, partition, design) in enumerate(cases):
            cohort(seed, arguments.signal).to_csv(table, index=False)
            with tempfile.TemporaryDirectory(dir=folder) as runs:
                placed = [replace(own, output_dir=runs) for own in configs[partition]]
                rows.append({"partition": partition, "design": design} | one_report(placed, design))
            print(seed, *rows[-1].values(), flush=True)
    found = pd.DataFrame(rows).set_index(["partition", "design"]).astype(float)
    print(f"\nShares of {len(found)} reports on synthetic data")
    print(found.groupby(level=[0, 1]).mean().round(3).to_string())
    print(found.mean().round(3).to_string())


if __name__ == "__main__":
    main()
