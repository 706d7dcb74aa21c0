"""Run the 36 configurations of Mantegazine et al., and set their published values beside ours.

"Performance evaluation of neural networks in federated learning for classification of
Alzheimer's disease stages".

examples:
  python scripts/splitfed_paper.py ADNI_DIR
  python scripts/splitfed_paper.py OASIS_DIR data=oasis image_size=96 rounds=20
  python scripts/splitfed_paper.py scans.csv seed=0,1,2 output_dir=runs/mine
  python scripts/splitfed_paper.py --tabulate output_dir=runs/mine
"""

import sys

import reproduce

from fedad.results.metrics import NAMES
from fedad.results.report import Section, Study, factors
from fedad.results.report.effects import Analysis
from fedad.results.report.table import Estimate, Number, ReportTable, Row

AXES = {
    "backbone.name": "backbone",
    "agg.name": "agg",
    "clients": "clients",
    "batch_size": "batch_size",
}
TABLE_2 = {
    "Few clients (up to 3)": "ResNet-50 or DenseNet-169, FedProx, batch 32",
    "Many clients (over 5)": "ResNet-50, FedAvg, batch 32",
    "Non-IID data": "ResNet-50, FedProx, batch 32",
}


def defaults(typed: reproduce.Settings) -> reproduce.Settings:
    return {"experiment": "grid", "data": "adni", "output_dir": "runs/splitfed"}


def section(study: Study) -> Section:
    caveat = (
        "The published values come from 548 ADNI scans. The authors' notebooks split those by "
        "image and pick the best round on test data, whereas these runs split by person and pick "
        "it on validation data, so the two columns do not measure the same thing."
    )
    if study.source != "adni":
        caveat += " These runs did not use data=adni, so they neither confirm nor refute the paper."
    return Section("Beside the paper", [caveat, quoted_values(study), table_2(study)])


def quoted_values(study: Study) -> ReportTable:
    rows: list[Row] = []
    for claim in reproduce.published("splitfed"):
        wanted = {key: int(claim[n]) if claim[n].isdigit() else claim[n] for key, n in AXES.items()}
        matches = [
            own
            for own in study.configurations
            if own.settings["setting"] == "federated" and wanted.items() <= own.settings.items()
        ]
        row: Row = {"Section": claim["section"]}
        row |= {factors.title(key): factors.shown(key, value) for key, value in wanted.items()}
        paper: Row = {
            "Metric": NAMES[claim["metric"]],
            "Published": Number(float(claim["percent"]), ".1f"),
        }
        for own in matches:
            value, interval, _ = Estimate.of(own.main, claim["metric"])
            ours = Estimate(100 * value, interval and [100 * end for end in interval], ".1f")
            rows.append(row | study.cells(own) | paper | {"fedad": ours, "Notes": study.notes(own)})
        if not matches:
            rows.append(row | paper | {"fedad": None, "Notes": "not run"})
    caption = (
        "The values that Mantegazine et al. quote, in percent, beside ours with 95 % intervals. "
        "Where a sentence of theirs omits a setting, it is taken from the sentence before. Their "
        "sections disagree on some values, and each is shown as published."
    )
    return study.table("splitfed-values", caption, rows)


def table_2(study: Study) -> ReportTable:
    ours = {choice.scenario: choice for choice in Analysis(study).choices}
    rows: list[Row] = []
    for scenario, recommended in TABLE_2.items():
        row: Row = {"Scenario": scenario, "Published": recommended, "fedad": "not run"}
        if choice := ours.get(scenario):
            row["fedad"] = study.label(choice.configuration)
            row["Test bal. accuracy"] = Estimate.of(choice.configuration.main, "balanced_accuracy")
            row["Clearly beats"] = choice.beaten
            row["Notes"] = study.notes(choice.configuration)
        rows.append(row)
    caption = (
        "Table 2 of Mantegazine et al. beside our choices, which are made on validation data. "
        "Clearly beats counts the scenario's other configurations that are worse on test data "
        "after Holm's correction."
    )
    return study.table("splitfed-table-2", caption, rows)


if __name__ == "__main__":
    sys.exit(reproduce.main(__doc__, defaults, section))
