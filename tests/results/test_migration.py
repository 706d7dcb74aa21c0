"""`format_1/` is a run of release 0.1.0 on the invented `people.csv`, with its model as JSON."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import fedad
from fedad.data import dataset, train_overlap
from fedad.results import migration
from fedad.results.run import Run

TABLE = ("data=table", "data.columns.image=null", "data.features=[x,sex]", "backbone=mlp")


@pytest.fixture
def old(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "runs" / "old"))
    model = json.loads((folder / "model.json").read_text())
    tensors = {name: np.array(values, np.float32) for name, values in model["tensors"].items()}
    save_file(tensors, folder / "model.safetensors", model["metadata"])
    (folder / "people.csv").rename(tmp_path / "people.csv")
    monkeypatch.chdir(tmp_path)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    yield Run.open(folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_it_opens_with_all_that_it_stored(old):
    stored = json.loads((old.path / "result.json").read_text())
    assert stored["format"] == 1
    assert old.result.items() >= (stored | {"format": 2}).items()
    assert (old.complete, old.code, old.settings().folds) == (True, "fedad 0.1.0", 5)


def test_it_predicts_the_same(old):
    found = fedad.predict(old, "people.csv")
    tested = (old.cohort["role"] == "test").to_numpy()
    assert found["p_yes"][tested].tolist() == pytest.approx(old.predictions["p_yes"], abs=1e-6)


def test_its_split_is_restored_and_can_be_kept(old):
    restored = dataset.restore(old.settings(), old.cohort)
    found = {"id": restored.id, "test_id": restored.test_id, "features": restored.features_id}
    assert old.result["data"].items() >= found.items()
    assert restored.cohort.rows["client"].tolist() == old.cohort["client"].tolist()
    new = fedad.train(*TABLE, "data.table=people.csv", rounds=1, seed=7, roles_from=str(old.path))
    assert new.cohort["role"].equals(old.cohort["role"])


def test_its_model_is_known_to_have_met_its_people(old, tmp_path):
    copy = Path(shutil.copy(old.path / "model.safetensors", tmp_path / "copy.safetensors"))
    met = train_overlap.seen_by_file(copy, search=tmp_path / "runs")
    assert met.complete
    assert set(met.people["subject"]) == set(old.cohort.query("role != 'test'")["subject"])


def test_its_report_names_nobody(old, tmp_path):
    assert "Q07" in old.result["notes"][1]
    fedad.report(old.path.parent, tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text()
    assert "stratified by their commonest: 1." in page
    assert ": Q07" not in page


@pytest.mark.parametrize(
    ("note", "public"),
    [
        ("Identical images: a = b, c: 1 = d and 1200 more.", "Identical images: 1,202."),
        ("Colour was converted to grey: p1/a.png, p2/b.png", "Colour was converted to grey: 2."),
        ("Left out 3: no T1w scan", "Left out 3: no T1w scan"),
        ("Labels with nobody in the test set: AD.", "Labels with nobody in the test set: AD."),
        ("Not used: p7.csv has no date", "Not used (see the notes in the run's result.json)."),
        ("Something unforeseen: p7", "Something unforeseen: 1."),
    ],
)
def test_names_are_taken_out_of_its_notes(note, public):
    (fields,) = migration.details([note])
    assert fedad.notes.Note(**fields).public == public


def test_its_unchecked_warm_start_is_a_finding():
    result = migration.from_format_1({"weights": "sha256:00", "notes": []})
    assert result["warm_start"] == {"people": 0, "known": False}
    assert result["note_details"][0]["important"]
