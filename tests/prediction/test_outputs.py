"""`predict` replaces its own earlier files, also those of release 0.1.0, and no others."""

import pytest
from PIL import Image

import fedad
from fedad.errors import ConfigError


@pytest.fixture
def predict(train, study, tmp_path):
    run, places = train("resnet18").path, {"output": tmp_path / "p.csv", "gradcam": tmp_path}
    return lambda *numbers: fedad.predict(run, *(study / f"scan{n}.png" for n in numbers), **places)


@pytest.mark.parametrize("name", ["p.csv", "0001-scan0.png"])
@pytest.mark.parametrize("ran_before", [False, True])
def test_a_file_that_the_user_wrote_or_edited_stops_the_command(
    predict, tmp_path, name, ran_before
):
    if ran_before:
        predict(0)
    (tmp_path / name).write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match=name):
        predict(0, 1)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.parametrize("recorded", [True, False])
def test_repeating_the_command_replaces_its_files(predict, tmp_path, recorded):
    predict(0, 1)
    if not recorded:
        for record in tmp_path.glob(".fedad-*"):
            record.unlink()
        with Image.open(overlay := tmp_path / "0001-scan0.png") as page:
            page.rotate(180).save(overlay)  # as if another model had drawn it
    predict(0, 2, 3)
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 4
    assert len(list(tmp_path.glob("*.png"))) == 4
