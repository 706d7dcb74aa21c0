"""`fedad export`: a copy of a run that needs no other file, to share or to archive."""

import shutil
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

import msgspec

from fedad import plugins, provenance
from fedad.config import load
from fedad.console import say
from fedad.errors import ConfigError
from fedad.files import Outputs, write_outputs
from fedad.models import model_io
from fedad.models.settings import ModelSettings
from fedad.notes import Note
from fedad.results import schema
from fedad.results.run import Run

_WITHOUT_PEOPLE = {"history.csv", "cross_site.csv"}


def export(run: Run, folder: Path, with_people: bool, allow: Collection[object]) -> Run:
    """Write `run` to `folder` with its frozen layers. Its people are left out unless asked for."""
    if folder.resolve().is_relative_to(run.path.resolve()):
        raise ConfigError(f"{folder} is in the run's own folder: choose another")
    config = run.settings()
    plugins.require_allowed({"backbone": msgspec.to_builtins(config.backbone)}, allow)
    settings, notes = run.config, run.notes
    if not with_people:
        # A filter can name a person.
        settings = settings | {"data": {k: v for k, v in settings["data"].items() if k != "where"}}
        notes = [Note(note.public, important=note.important) for note in notes]
    # Assembled first, since result.json records the size of each file.
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        model_io.copy_whole(run.path, ModelSettings.of(config), copy)
        for table in run.path.glob("*.csv"):
            if with_people or table.name in _WITHOUT_PEOPLE:
                shutil.copyfile(table, copy / table.name)
        (copy / "config.yaml").write_bytes(msgspec.yaml.encode(settings))
        schema.write(copy, {**run.result, "format": schema.FORMAT, "notes": notes})
        paths = [path for path in copy.rglob("*") if path.is_file()]
        files = {p.relative_to(copy).as_posix(): partial(shutil.copyfile, p) for p in paths}
        write_outputs(Outputs(folder, "export", files))
    provenance.remember_people(load([]).cache_dir, run, Run(folder))  # in this computer's cache
    people = "It lists people's IDs and labels." if with_people else "It lists no person."
    code = f" It needs the code of {config.backbone.target}." if config.backbone.target else ""
    say(f"Wrote {folder}. {people}{code}")
    return Run(folder)
