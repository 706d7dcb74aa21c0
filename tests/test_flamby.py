import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def flamby(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(str(SCRIPTS / "flamby.py"))


@pytest.mark.parametrize(("name", "folder"), [("heart", "heart-uci"), ("brca", "brca-flamby")])
def test_the_original_files_give_flambys_people_and_split(flamby, name, folder):
    if "FEDAD_TEST_DATA" not in os.environ:
        pytest.skip("FEDAD_TEST_DATA does not name a folder with FLamby's tables")
    tables = Path(os.environ["FEDAD_TEST_DATA"], "tables")
    expected = pd.read_csv(tables / f"{name}.csv").rename(
        columns={"event": "label", "days": "time"}
    )
    found = flamby[f"read_{name}"](tables / folder)[expected.columns]
    if name == "heart":  # the original files name nobody
        found["subject"] = expected["subject"]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)


def test_it_sets_our_scores_beside_the_published_ones(flamby, tmp_path):
    random = np.random.default_rng(0)
    for site in flamby["HOSPITALS"]:
        rows = pd.DataFrame(random.integers(1, 4, (60, 14))).astype(str)
        rows[13] = (rows[0].astype(int) > 1) * 2
        rows.loc[0, 4] = rows.loc[1, 12] = "?"
        rows.to_csv(tmp_path / f"processed.{site}.data", header=False, index=False)
    output = tmp_path / "out"
    assert flamby["main"]([str(tmp_path), "--seeds", "2", "rounds=1", f"output_dir={output}"]) == 0
    assert len(pd.read_csv(output / "heart.csv")) == 4 * 59

    runs = [pd.read_csv(path) for path in output.glob("heart/*/predictions.csv")]
    by_site = [(run["label"] == run["predicted"]).groupby(run["site"]).mean() for run in runs]
    table = pd.read_csv(output / "comparison.csv").set_index(["test", "flamby_method"])
    row = table.loc["mean over sites", "best federated"]
    assert (row["fedad"], row["flamby"]) == pytest.approx((np.mean(by_site), 0.731), abs=1e-4)
    assert (row["difference"] == "within noise") == (row["low"] <= 0.731 <= row["high"])


def test_a_damaged_file_is_refused(flamby, tmp_path, capsys):
    (tmp_path / "processed.cleveland.data").write_text("63,1\n")
    assert flamby["main"]([str(tmp_path), f"output_dir={tmp_path / 'out'}"]) == 2
    assert "does not hold FLamby's heart files" in capsys.readouterr().err
