import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedad.cli import main
from fedad.config import load
from fedad.data import dataset
from fedad.data.prepare import prepare
from fedad.errors import ConfigError, DataError


@pytest.fixture
def study(tmp_path, write):
    """The settings for 24 people's pictures in tmp_path/study, after `edits` to their table."""
    rng = np.random.default_rng(0)
    for i in range(24):
        Image.fromarray(rng.integers(0, 255, (9, 9), np.uint8)).save(write(f"study/{i}.png"))

    def study(*overrides, edits=()):
        rows = [
            [f"{i}.png", f"p{i}", ("CN", "AD")[i % 2], "XY"[i // 12], 60 + i] for i in range(24)
        ]
        for (number, column), value in dict(edits).items():
            rows[number - 2][column] = value
        table = write("study/t.csv", [["image", "subject", "label", "site", "age"], *rows])
        common = ["data=table", f"data.table={table}", "data.features=[age]", "image_size=32"]
        return load([*common, f"output_dir={tmp_path / 'runs'}", *overrides])

    return study


def test_identity_follows_the_data_and_the_folds_ignore_the_model(study, tmp_path):
    images = dataset.load(study())
    shutil.copytree(tmp_path / "study", tmp_path / "moved")
    table = dataset.load(study("backbone=mlp", f"data.root={tmp_path / 'moved'}"))
    assert table.pixels is None
    assert images.labels.tolist() == [0, 1] * 12
    assert (images.id, images.test_id) == (table.id, table.test_id)
    assert images.cohort.rows.equals(table.cohort.rows)

    older = dataset.load(study("backbone=mlp", edits={(2, 4): 99}))
    assert older.id == table.id
    assert images.features_id is None
    assert older.features_id != table.features_id
    assert len({images.key, table.key, older.key}) == 3
    assert dataset.load(study(edits={(2, 2): "AD"})).id != images.id


def test_only_a_model_with_a_table_takes_a_row_without_an_image(study):
    with pytest.raises(DataError, match="row 5: has no image"):
        dataset.load(study(edits={(5, 0): ""}))
    both = dataset.load(study("backbone=multi_input", edits={(5, 0): ""}))
    assert not both.pixels.array[3].any()


def test_a_person_cannot_be_at_two_sites_that_are_clients(study):
    with pytest.raises(DataError, match=r"row 2: p0 is at the sites X and Y.*\n  row 20: p0"):
        dataset.load(study("partition=site", edits={(20, 1): "p0"}))


def test_unreadable_images_are_listed_with_their_rows(study, write):
    write("study/1.png", "not a picture")
    write("study/7.png")
    with pytest.raises(DataError, match=r"row 3: .*1\.png: .*\n  row 9: .*7\.png: "):
        dataset.load(study())


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*") if path.is_file()}


def test_prepare_shows_and_writes_what_training_will_use(study, tmp_path, capsys):
    config = study("data.classes=[CN,AD]", edits={(2, 2): "MCI", (3, 1): "=1+1"})
    source = stamps(tmp_path / "study")
    prepared = prepare(config, export=True)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "all 11 (11) 12 (12) 23 (23)" in lines
    assert "X 5 (5) 6 (6) 11 (11)" in lines
    assert "Left out 1: the label 'MCI' is not in data.classes" in lines
    assert "row 2," in (prepared.path / "left_out.csv").read_text()
    assert ",=1+1" not in (prepared.path / "manifest.csv").read_text()
    assert len(prepared.sheets) == 1
    assert stamps(tmp_path / "study") == source

    def reread(name):
        table = f"data.table={prepared.path / name}"
        return dataset.load(load(["data=table", table, "image_size=32"]))

    assert reread("manifest.csv").id == prepared.dataset.id
    exported = reread("slices.csv").manifest
    assert exported.rows["subject"].equals(prepared.dataset.manifest.rows["subject"])
    pixels = np.stack([Image.open(path) for path in exported.paths]) / 255
    np.testing.assert_allclose(pixels, prepared.dataset.pixels.array[:, 0], atol=1 / 255)

    exported.paths[0].unlink()
    written = stamps(prepared.path)
    prepare(config, export=True)
    assert dict(stamps(prepared.path).items() - written.items()).keys() == {exported.paths[0]}


def test_prepare_replaces_only_its_own_files(study, tmp_path, write):
    output = tmp_path / "out"
    prepare(study(), output=output, export=True)
    mine = write("out/notes.txt", "mine")
    prepare(study(edits={(2, 2): "AD"}), output=output)
    assert not (output / "slices").exists()
    assert mine.read_text() == "mine"

    with pytest.raises(ConfigError, match="would change the source"):
        prepare(study(f"data.table={output / 'manifest.csv'}"), output=output)
    with pytest.raises(ConfigError, match="Will not overwrite manifest"):
        prepare(study(), output=write("other/manifest.csv", "mine").parent)


def test_prepare_never_removes_the_images_that_it_reads(study, tmp_path):
    output = prepare(study(), output=tmp_path / "out", export=True).path
    exported = next(output.glob("slices/CN/p0_*"))
    with pytest.raises(ConfigError, match="holds images that are being read"):
        prepare(study(edits={(2, 0): exported}), output=output)
    assert exported.exists()


def test_volumes_are_exported_whole(study, write):
    ball = np.sum((np.indices((12, 12, 12)) - 6) ** 2, axis=0, dtype=np.float32).clip(max=20)
    nibabel.Nifti1Image(20 - ball, np.diag([9.0, 9, 9, 1])).to_filename(write("study/v.nii"))
    edits = {(row, 0): "" for row in range(2, 25)} | {(25, 0): "v.nii"}
    prepared = prepare(study("view=volume", "backbone=multi_input", edits=edits), export=True)
    volume = nibabel.load(prepared.path / "slices/AD/p23_row-25.nii.gz")
    assert nibabel.aff2axcodes(volume.affine) == ("R", "A", "S")
    assert volume.get_fdata().max() == 1
    np.testing.assert_array_equal(volume.get_fdata(), prepared.dataset.pixels.array[-1, 0])


def test_synthetic_data_is_marked(tmp_path):
    summary = prepare(load(["backbone=mlp"]), output=tmp_path).summary
    assert summary.startswith("260 people, 548 scans, all synthetic")


def test_the_command_exits_with_2_for_bad_data(study, tmp_path, capsys):
    words = ["prepare", "data=table", f"data.table={study().data.table}", "image_size=32"]
    assert main([*words, "--output", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/sheets/page-001.png").exists()
    (tmp_path / "study/3.png").unlink()
    assert main(words) == 2
    assert "row 5: cannot find" in capsys.readouterr().err
