import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from fedad import cli
from fedad.errors import RunError
from fedad.results import metrics
from fedad.results.recorder import record
from fedad.results.report import report
from fedad.results.report.table import Estimate, ReportTable, Spread, latex

NAMES = ("=1+1", "<b>&amp;_50%", "[x](y)|$\\a{#}~^*ε*")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def awkward(writer, tmp_path_factory):
    """A report on synthetic runs in which every name that a user chooses is awkward."""
    write = writer(tmp_path_factory.mktemp("runs"))
    named = {"classes": NAMES, "sites": NAMES, "partition": {"name": "site"}, "people": 150}
    notes = [NAMES[1], "A note"]
    for setting in ("federated", "isolated"):
        for name in NAMES[1:]:
            facts = {"synthetic": True, "pretrained": name == NAMES[1], "notes": notes}
            write(setting=setting, backbone__name=name, data__root=NAMES[2], facts=facts, **named)
    write(seed=1, stop=RunError(NAMES[0]), **named)
    return report(write.folder)


def test_every_table_and_figure_is_written(awkward):
    figures = "overview effects learning-curves roc confusion calibration class-shares cross-site"
    assert set(awkward.figures) == set(figures.split())
    for path in awkward.figures.values():
        assert path.read_bytes().startswith(b"\x89PNG")
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert {"results", "comparisons", "by-setting", "best-choices"} <= set(awkward.tables)
    for name in set(awkward.tables) - {"not-included"}:
        for kind in ("csv", "md", "tex"):
            assert "synthetic" in (awkward.path.parent / "tables" / f"{name}.{kind}").read_text()
    assert awkward.tables["results"]["Notes"].str.contains("not pretrained").sum() == 2


def test_the_page_stands_alone_and_names_stay_text(awkward):
    page = Page(awkward.path.read_text(encoding="utf-8"))
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert set(NAMES) <= set(page.texts)
    assert "1 run is not included" in page.texts


def test_names_stay_text_in_markdown_and_csv(awkward):
    folder = awkward.path.parent / "tables"
    rendered = MarkdownIt("gfm-like", {"linkify": False}).render((folder / "sites.md").read_text())
    assert Page(rendered).tags == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(NAMES) <= set(Page(rendered).texts)
    with (folder / "sites.csv").open(encoding="utf-8") as file:
        assert {row["Site"] for row in csv.DictReader(file)} == {"'=1+1", *NAMES[1:]}


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no TeX")
def test_the_latex_compiles_and_names_stay_text(awkward):
    folder = awkward.path.parent
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"]
    compiled = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert compiled.returncode == 0, compiled.stdout[-1500:]

    def words(path):
        return subprocess.check_output(["pdftotext", folder / path, "-"], text=True)

    assert all(name in words("report.pdf") for name in ("=1+1", "<b>&amp;_50%", "(U+03B5)"))
    assert all(text in words("report.pdf") for text in ("in no table or figure", "A note"))
    assert "synthetic data" in words("figures/roc.pdf")


def test_numbers_in_each_format():
    rows = [{"Name": "-a", "Gain": Estimate(-0.25, [-0.5, 0.1]), "F1": Spread(float("nan"), None)}]
    table = ReportTable("t", "Caption.", rows)
    assert table.csv() == "Name,Gain,Gain low,Gain high,F1,F1 SD\n'-a,-0.25,-0.5,0.1,,\n"
    assert "| -a | -0.250 [-0.500, 0.100] | undefined |" in table.markdown()
    assert r"-a & $-$0.250 {\scriptsize[$-$0.500, 0.100]} & undefined \\" in table.latex()
    assert latex("a--b\n\nc") == "a-{}-b c"


def test_a_long_table_is_broken_over_pages():
    text = ReportTable("t", "Caption.", [{"n": n} for n in range(100)]).latex()
    assert text.count(r"\begin{table}") == 3
    assert re.findall(r"(?m)^(\d+) ", text) == [str(n) for n in range(100)]


def test_the_command_replaces_only_its_own_files_and_needs_no_torch(write, tmp_path):
    run = write(people=10)
    output = tmp_path / "out"
    (output / "tables").mkdir(parents=True)
    for name in ("mine.csv", "old.csv"):
        (output / "tables" / name).touch()
    (output / ".written.json").write_text(json.dumps(["tables/old.csv"]))  # as fedad 0.1.0 did
    script = "import sys, fedad.cli; sys.exit(fedad.cli.main() or 'torch' in sys.modules)"
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script, "report", run.path]
    printed = subprocess.check_output([*command, "-o", output], text=True)
    assert str(output / "report.html") in printed
    assert (output / "tables" / "mine.csv").exists()
    assert not (output / "tables" / "old.csv").exists()
    stored = pd.read_csv(output / "tables" / "results.csv")
    assert stored["Accuracy"].item() == pytest.approx(run.result["test"]["accuracy"], abs=1e-5)


def test_a_deployed_run_is_shown_and_never_paired(write):
    simulated = write()
    facts = {key: simulated.result[key] for key in ("classes", "majority", "data")}
    with record(write.folder / "sites", simulated.config, None, facts | {"deployed": True}) as run:
        confusion = [[3, 1, 0], [0, 2, 0], [1, 0, 3]]  # all that release 0.1.0 got from sites
        test = metrics.from_confusion(confusion)
        scores = {"people": None, "scans": 10, "test": test, "intervals": dict.fromkeys(test)}
        baseline = simulated.result["baseline"]
        run.finish_scored(scores | {"confusion": confusion, "baseline": baseline}, {})
    tables = report(write.folder).tables
    row = next(t for n, t in tables.items() if "results" in n and "Notes" in t).iloc[0]
    assert row["Notes"] == "deployed"
    assert row["Accuracy"] == 0.8
    classes = [t for n, t in tables.items() if "classes" in n and "Notes" in t]
    assert classes[0]["Sensitivity"].tolist() == [0.75, 1, 0.75]
    assert row[["Accuracy low", "AUC"]].isna().all()
    assert not any("comparisons" in name for name in tables)


def test_a_folder_without_results(write, tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 2
    assert cli.main(["report", str(tmp_path / "absent")]) == 2
    assert "no runs under" in capsys.readouterr().err
    write(stop=RunError("the loss is not finite"))
    assert "failed (the loss or the predictions were not finite)" in report(write.folder).summary
