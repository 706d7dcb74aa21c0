"""What a run knows about the people, the weights and the code that came before it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import fedad
from fedad import pipeline, provenance
from fedad.config import load
from fedad.data import dataset, train_overlap
from fedad.errors import ConfigError, DataError

TABLE = ("backbone=mlp", "data.features=[x,sex]")
IMAGES = ("backbone=resnet10t", "image_size=32", "split=none")


class Study:
    """Sixty invented people at three sites, each with a picture of noise."""

    def __init__(self, folder):
        self.folder, rng = folder, np.random.default_rng(0)
        self.rows = pd.DataFrame(
            {
                "subject": [f"P{n:03}" for n in range(60)],
                "image": [self.picture(f"{n}.png", rng) for n in range(60)],
                "label": ["CN", "AD"] * 30,
                "site": list("ABC") * 20,
                "x": rng.normal(size=60).round(3),
                "sex": rng.choice(["F", "M"], 60),
            }
        )

    def picture(self, name, rng):
        Image.fromarray(rng.integers(255, size=(32, 32), dtype=np.uint8)).save(self.folder / name)
        return name

    def settings(self, *overrides, rows=None):
        table = self.folder / "table.csv"
        (self.rows if rows is None else rows).to_csv(table, index=False)
        places = (f"data.table={table}", f"output_dir={self.folder / 'runs'}")
        return ["data=table", *places, "rounds=1", "clients=2", "device=cpu", *overrides]

    def train(self, *overrides, rows=None):
        return fedad.train(*self.settings(*overrides, rows=rows))

    def locate(self, *overrides, rows=None):
        return pipeline.locate(load(self.settings(*overrides, rows=rows)))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def first(study):
    return study.train(*IMAGES, "backbone.weights=none")


def start(file):
    return (*IMAGES, f"backbone.weights={file}", "backbone.freeze=none")


def test_roles_from_knows_people_by_id_and_by_image(study, first):
    rows = study.rows.copy()
    rows.loc[:19, "subject"] = [f"renamed{n}" for n in range(20)]
    rows.loc[20:39, "subject"] = "sub-" + rows["subject"].str.lower()
    rows.loc[20:39, "image"] = ""
    rows.loc[60] = ["newcomer", "", "AD", "A", 0.0, "F"]
    config = load(study.settings(*TABLE, "seed=5", f"roles_from={first.path}", rows=rows))
    found = dataset.load(config)
    assert found.cohort.rows["role"][:60].tolist() == first.cohort["role"].tolist()
    assert [note.names for note in found.notes if "roles_from" in note] == [("newcomer",)]


def test_roles_from_that_would_do_nothing_is_refused(study, first):
    strangers = study.rows.assign(subject="x" + study.rows["subject"], image="")
    with pytest.raises(DataError, match="none of these people"):
        study.locate(*TABLE, f"roles_from={first.path}", rows=strangers)
    with pytest.raises(ConfigError, match="fold=null"):
        study.locate(*TABLE, f"roles_from={first.path}", "fold=1")
    with pytest.raises(ConfigError, match=r"no cohort\.csv"):
        study.locate(*TABLE, f"roles_from={first.path.parent}")


def test_two_spellings_in_one_table_are_two_people():
    known = pd.DataFrame({"subject": ["007"], "fingerprint": "", "role": "train"})
    assert train_overlap.roles_in(known, ["7"], [""]) == ["train"]
    assert train_overlap.roles_in(known, ["7", "007"], ["", ""]) == ["", "train"]


@pytest.mark.parametrize("other", ["seed=1", "fold=2", "test_site=A"])
def test_weights_that_met_the_test_people_are_refused(study, first, other):
    with pytest.raises(DataError, match=r"(?s)test people trained them: P0.*roles_from"):
        study.locate(*start(first.path / "model.safetensors"), other)


def test_other_ids_do_not_hide_the_same_images(study, first):
    renamed = study.rows.assign(subject="x" + study.rows["subject"])
    with pytest.raises(DataError, match="test people trained them"):
        study.locate(*start(first.path / "model.safetensors"), rows=renamed)


def test_the_overlap_follows_a_chain_whose_folders_are_gone(study, first, tmp_path):
    origin = Path(shutil.copytree(first.path, tmp_path / "origin"))
    unmet = study.rows[first.cohort["role"] == "test"]
    second = study.train(*start(origin / "model.safetensors"), "data.columns.site=null", rows=unmet)
    assert second.result["warm_start"] == {"people": 60 - len(unmet), "known": True}
    assert second.result["typed"]["backbone.weights"].endswith("model.safetensors")
    assert not any("unknown" in note for note in second.notes)
    shutil.rmtree(origin)

    cold = f"cache_dir={tmp_path / 'cache'}"
    study.locate(*start(second.path / "model.safetensors"), f"roles_from={second.path}", cold)
    others = study.rows.drop(unmet.index)
    with pytest.raises(DataError, match="test people trained them"):
        study.locate(*start(second.path / "model.safetensors"), cold, rows=others)

    copy = Path(shutil.copy(second.path / "model.safetensors", tmp_path / "copy.safetensors"))
    shutil.rmtree(second.path)
    with pytest.raises(DataError, match="test people trained them"):
        study.locate(*start(copy), rows=others)
    assert b"P0" not in copy.read_bytes().partition(b"}}")[0]


def test_an_export_without_people_is_still_traced_on_this_computer(study, first, tmp_path):
    shared = fedad.export(first, tmp_path / "shared")
    assert shared.cohort is None
    with pytest.raises(DataError, match="test people trained them"):
        study.locate(*start(shared.path / "model.safetensors"), "seed=1")


def test_weights_of_unknown_people_are_flagged_before_training(study, first, tmp_path, capsys):
    save_file(load_file(first.path / "model.safetensors"), tmp_path / "bare.safetensors")
    run = study.train(*start(tmp_path / "bare.safetensors"), "seed=1")
    (note,) = (note for note in run.notes if "unknown who trained" in note)
    assert note.important
    assert "unknown who trained" in capsys.readouterr().out.partition("Tested on")[0]
    assert not train_overlap.seen_by_run(run).complete


def test_an_isolated_clients_file_has_met_its_own_people(study):
    run = study.train(*TABLE, "setting=isolated")
    met = train_overlap.seen_by_file(run.path / "clients" / "2.safetensors")
    own = run.cohort.query("client == 'client-2' and role != 'test'")
    assert set(met.people["subject"]) == set(own["subject"])


@pytest.mark.parametrize(
    "settings",
    [
        ("backbone=multi_input", "backbone.networks=[resnet10t]", "backbone.weights=none"),
        (*TABLE, "partition=site", "agg=fedbn", "backbone.table.batch_norm=true"),
        (*TABLE, "partition=dirichlet", "agg=scaffold"),
        (*TABLE, "setting=centralized"),
        (*TABLE, "setting=isolated", "partition=site"),
    ],
    ids=" ".join,
)
def test_a_test_site_does_not_change_the_model_by_a_bit(study, settings):
    settings = (*settings, "data.features=[x,sex]", "image_size=32", "test_site=B", "rounds=2")
    rng, rows = np.random.default_rng(1), study.rows.copy()
    unseen = rows["site"] == "B"
    rows.loc[unseen, "image"] = [study.picture(f"other{n}.png", rng) for n in range(20)]
    rows.loc[unseen, "label"] = rng.choice(["AD", "CN"], 20, p=[0.8, 0.2])
    rows.loc[unseen, "x"] = [np.nan, *rng.normal(100, 9, 19)]
    rows.loc[unseen, "sex"] = "other"
    one, other = study.train(*settings), study.train(*settings, rows=rows.drop(index=1))
    assert one.predictions["subject"].tolist() == study.rows["subject"][unseen].tolist()
    assert one.path != other.path
    files = [[file.read_bytes() for file in run.model_files] for run in (one, other)]
    assert files[0]
    assert files[0] == files[1]


def test_rows_shared_with_a_test_site_leave_the_whole_data_set(study):
    rows = study.rows.copy()
    rows.loc[0, "image"] = shutil.copy(study.folder / "1.png", study.folder / "copy.png").name
    found = dataset.load(load(study.settings(*IMAGES, "test_site=B", rows=rows)))
    assert found.table["subject"].tolist() == rows["subject"][1:].tolist()
    whole = dataset.load(load(study.settings(*IMAGES, rows=rows)))
    assert np.array_equal(found.pixels.array, whole.pixels.array[1:])


def test_a_feature_that_gives_the_label_is_in_the_output_and_the_run(study, capsys):
    run = study.train(*TABLE, rows=study.rows.assign(x=study.rows["x"] + study.rows.index % 2 * 9))
    assert "'x' alone all but gives the label" in capsys.readouterr().out.partition("Tested on")[0]
    assert any(note.important and "'x' alone" in note for note in run.notes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", None),
        ("model.safetensors", b"cut short"),
        ("predictions.csv", None),
        ("result.json", b""),
        ("result.json", b'{"format": 2, "status": "finished"}'),
        ("result.json", b'{"format": 2, "status": "finished", "test": 3}'),
    ],
)
def test_a_damaged_run_is_made_anew(study, name, content, capsys):
    run = study.train(*TABLE)
    expected, file = run.predictions, run.path / name
    file.unlink() if content is None else file.write_bytes(content)
    assert name in fedad.Run(run.path).defect
    capsys.readouterr()
    again = study.train(*TABLE)
    assert "made anew" in capsys.readouterr().out
    assert again.complete
    assert again.predictions.equals(expected)


def test_other_code_makes_another_run_of_the_same_identity(study, monkeypatch):
    one = study.train(*TABLE)
    monkeypatch.setattr(provenance, "source_digest", lambda package: "another")
    other = study.train(*TABLE)
    assert one.complete
    assert (one.path != other.path, one.code != other.code) == (True, True)
    assert one.result["identity"] == other.result["identity"]


def test_only_what_computes_counts_as_code(tmp_path):
    def digest(source, file="training/step.py"):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        (folder / file).parent.mkdir(parents=True)
        (folder / file).write_text(source)
        return provenance.source_digest(folder)

    plain = digest("def f(a, b):\n    return a - b * 0\n")
    assert plain == digest('"""Hm."""\ndef f(a,b):\n  """So."""\n  return a - (b*0)  # yes\n')
    assert plain != digest("def f(a, b):\n    return (a - b) * 0\n")
    assert plain != digest("def f(a, b):\n    return a - b * 0.0\n")
    for file in ("results/survival.py", "results/summed.py", "deploy/masking.py", "new/step.py"):
        assert digest("x = 1", file) != digest("x = 2", file)
    assert digest("x = 1", "cli/train.py") == digest("x = 2", "cli/train.py")


def test_every_file_that_is_listed_as_not_computing_exists():
    package = Path(fedad.__file__).parent
    assert [p for p in provenance._NOT_COMPUTING if not any(package.glob(p))] == []


@pytest.mark.parametrize("how", [fedad.train, lambda *settings: fedad.sweep(*settings)[0]])
def test_a_finished_run_takes_up_added_and_corrected_covariates(study, how):
    plain = ("backbone=mlp", "data.features=[x]")
    first = study.train(*plain, rows=study.rows.drop(columns="sex"))
    trained = (first.path / "model.safetensors").stat().st_mtime_ns
    for sex in (["F", "M"] * 30, ["M", "F"] * 30):
        again = how(*study.settings(*plain, rows=study.rows.assign(sex=sex)))
        assert again.cohort["sex"].tolist() == sex
        assert again.result["data"]["covariates"]["sex"] == "category"
        assert again.complete
        assert (again.path / "model.safetensors").stat().st_mtime_ns == trained


def test_a_loader_reads_once_and_splits_once_per_split(study, monkeypatch):
    calls, read = [], dataset.sources.read
    monkeypatch.setattr(dataset.sources, "read", lambda *a, **k: calls.append(1) or read(*a, **k))
    loader, changes = dataset.Loader(), ("lr=0.1", "lr=0.2", "seed=1")
    one, same, other = (loader.load(load(study.settings(*TABLE, c))) for c in changes)
    assert (len(calls), one is same, one.key != other.key) == (1, True, True)
    assert other.key == dataset.load(load(study.settings(*TABLE, "seed=1"))).key
