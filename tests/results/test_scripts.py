import runpy
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from fedad import cli
from fedad.results.report.study import collect
from fedad.results.report.table import ReportTable
from fedad.results.run import Run

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch):
    """Load a script, or with arguments run it and return its exit status."""
    monkeypatch.syspath_prepend(SCRIPTS)

    def load(name, *words):
        if not words:
            return runpy.run_path(str(SCRIPTS / name))
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return stopped.value.code

    return load


def tabulate(script, name, folder):
    (study,), _ = collect(Run.find(folder))
    items = script(name)["section"](study).items
    return {item.name: item.frame() for item in items if isinstance(item, ReportTable)}


@pytest.mark.parametrize(
    ("data", "sites", "numbers", "published"),
    [
        ("covid_cxr", ("A", "F"), "1357", (0.750, 0.734, 0.687, 0.636)),
        ("adni", ("ADNI1", "ADNI3"), "2367", (0.808, 0.866, 0.058, 0.745)),
    ],
)
def test_merge_sets_each_published_value_beside_ours(
    script, write, data, sites, numbers, published
):
    common = {"data__name": data, "sites": sites, "classes": ("no", "yes"), "fold": 0}
    for backbone, setting in product(("mlp", "multi_input"), ("isolated", "federated")):
        last = write(backbone__name=backbone, setting=setting, partition={"name": "site"}, **common)
    found = tabulate(script, "merge_paper.py", write.folder)
    ends = [found[f"merge-table-{number}"].iloc[-1] for number in numbers]
    assert tuple(row.get("Published", row.get(sites[1])) for row in ends) == published
    assert ends[3]["fedad"] == pytest.approx(last.result["test"]["f1_positive"])
    assert len(found["merge-inputs-by-settings"]) == 4
    against = ["Table, federated", "Table, isolated", "Both, isolated"]
    assert found["merge-comparisons"]["Minus"].tolist() == against


def test_the_first_papers_values_stand_with_their_sections(script, write):
    run = write(agg={"name": "fedprox"}, clients=7, batch_size=32)
    values = tabulate(script, "splitfed_paper.py", write.folder)["splitfed-values"]
    headline = values[values["Published"] == 91.2]
    assert headline[["Section", "Batch size"]].to_numpy().tolist() == [
        ["5.2.1", 64],
        ["5.2.3", 32],
        ["6", 32],
    ]
    assert headline["Notes"].iloc[0] == "not run"
    assert headline["fedad"].iloc[1] == pytest.approx(100 * run.result["test"]["accuracy"])


def test_overrides_replace_the_sweeps_own_values(script, monkeypatch, tmp_path):
    commands = []
    monkeypatch.setattr(cli, "main", lambda words: commands.append(words) or 2)
    assert script("merge_paper.py", "fold=0", tmp_path, "experiment=merge_adni") == 2
    table = tmp_path / "scans.csv"
    table.touch()
    assert script("splitfed_paper.py", table, "rounds=2", f"data.features=[{'a,' * 200}]") == 2
    merge, grid = map(set, commands)
    assert {"-m", "data=adni", f"data.root={tmp_path}", "data.site_by=phase"} <= merge
    assert [word for word in merge if word.startswith("fold=")] == ["fold=0"]
    assert {"experiment=grid", "data=table", f"data.table={table}", "rounds=2"} <= grid


def test_merge_goes_from_data_to_tables(script, tmp_path):
    sweep = ["backbone=mlp", "fold=0", "rounds=1", "data=demo", f"output_dir={tmp_path}"]
    assert script("merge_paper.py", *sweep) == 0
    table = pd.read_csv(tmp_path / "report" / "tables" / "merge-table-3.csv")
    assert table["Setting"].tolist() == ["centralized", "federated"]
    assert "Published" not in table
    assert table["Notes"].str.startswith("synthetic").all()
    assert (tmp_path / "report" / "figures" / "merge-figure-2.pdf").exists()
