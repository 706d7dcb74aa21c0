import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedad.errors import ConfigError, RunError
from fedad.files import Outputs, atomic, file_hash, write_outputs

OLD = {"page.html": "old page", "tables/a.csv": "old a", "figures/b.png": b"old b"}
NEW = {"page.html": "new page", "tables/a.csv": "new a", "tables/c.csv": "new c"}


def write(folder, files, **options):
    write_outputs(Outputs(folder, "report", files, **options))


def contents(folder, pattern="[!.]*"):
    files = filter(Path.is_file, folder.rglob(pattern))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_command_replaces_its_own_files_and_removes_its_stale_ones(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / ".partial-results-old.txt").write_text("mine")
    write(tmp_path, NEW)
    assert contents(tmp_path) == NEW | {"notes.txt": "mine"}
    assert not (tmp_path / "figures").exists()
    assert set(contents(tmp_path, ".*")) == {".fedad-report.json", ".partial-results-old.txt"}


@pytest.mark.parametrize("kind", ["the user's", "edited", "another command's", "a link"])
def test_a_file_that_is_not_the_commands_own_stops_the_whole_write(tmp_path, kind):
    target = tmp_path / "tables/c.csv"
    write(tmp_path, OLD | ({"tables/c.csv": "c"} if kind == "edited" else {}))
    if kind == "another command's":
        write_outputs(Outputs(tmp_path, "cuts", {"tables/c.csv": "c"}))
    elif kind == "a link":
        target.symlink_to(tmp_path / "nowhere")
    else:
        target.write_text("mine")
    before = contents(tmp_path, "*")
    with pytest.raises(ConfigError, match=r"Will not overwrite tables/c\.csv"):
        write(tmp_path, NEW)
    assert contents(tmp_path, "*") == before


def test_a_stale_file_stays_if_edited_or_asked_for(tmp_path):
    write(tmp_path, OLD)
    write(tmp_path, NEW, keep_earlier=True)
    assert contents(tmp_path) == NEW | {"figures/b.png": "old b"}
    (tmp_path / "figures/b.png").write_text("edited")
    write(tmp_path, {"page.html": "page"})
    assert contents(tmp_path) == {"page.html": "page", "figures/b.png": "edited"}


def test_a_full_disk_in_one_folder_leaves_every_folder_as_it_was(tmp_path):
    write(tmp_path / "a", OLD)
    before = contents(tmp_path, "*")
    with pytest.raises(RunError, match="No space left"):
        write_outputs(
            Outputs(tmp_path / "a", "report", NEW), Outputs(tmp_path / "b", "cuts", {"x": full})
        )
    assert contents(tmp_path, "*") == before


@pytest.mark.parametrize("failing", range(5))
def test_a_rename_that_fails_undoes_the_others(tmp_path, monkeypatch, failing):
    write(tmp_path, OLD)
    before, calls, replace = contents(tmp_path, "*"), iter(range(99)), os.replace
    monkeypatch.setattr(os, "replace", lambda *a: (full if next(calls) == failing else replace)(*a))
    with pytest.raises(RunError):
        write(tmp_path, NEW)
    assert contents(tmp_path, "*") == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("last", range(5))
def test_the_next_run_cleans_up_after_one_that_was_killed(tmp_path, last):
    write(tmp_path, OLD)
    if not (child := os.fork()):
        calls, replace = iter(range(99)), os.replace
        os.replace = lambda *a: os._exit(0) if next(calls) == last else replace(*a)
        try:
            write(tmp_path, NEW)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert contents(tmp_path, ".partial-*")
    write(tmp_path, third := {"page.html": "third", "tables/a.csv": "third"})
    assert contents(tmp_path) == third
    assert not contents(tmp_path, ".partial-*")


def test_files_written_under_the_same_key_are_not_made_again(tmp_path):
    write(tmp_path, {"a": "1", "b": "1"}, key="k")
    (tmp_path / "b").unlink()
    write(tmp_path, {"a": full, "b": "2"}, key="k")
    assert contents(tmp_path) == {"a": "1", "b": "2"}
    write(tmp_path, {"a": "3", "b": "3"}, key="other")
    assert contents(tmp_path) == {"a": "3", "b": "3"}


def test_files_from_before_records_were_kept_can_be_claimed_once(tmp_path):
    (tmp_path / "page.html").write_text("from an earlier release")
    write(tmp_path, NEW, unrecorded=lambda: ["page.html", "gone.csv"])
    assert contents(tmp_path) == NEW
    (tmp_path / "page.html").write_text("edited")
    with pytest.raises(ConfigError):
        write(tmp_path, NEW, unrecorded=lambda: ["page.html"])


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "out").mkdir()
    files = dict.fromkeys(["../mine.txt", str(mine)], (file_hash(mine),))
    (tmp_path / "out/.fedad-report.json").write_text(json.dumps({"key": None, "files": files}))
    write(tmp_path / "out", NEW)
    assert mine.exists()


def test_a_file_has_the_ordinary_mode_whatever_wrote_it(tmp_path):
    (tmp_path / "plain").touch()
    with atomic(tmp_path / "model.safetensors") as scratch:
        save_file({"weight": np.ones(1)}, scratch)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode
