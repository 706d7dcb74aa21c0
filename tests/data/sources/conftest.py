import csv

import pytest
from msgspec.structs import replace

from fedad.config import load
from fedad.data import sources


@pytest.fixture
def write(tmp_path):
    """Write text, or rows as a table, to a file under tmp_path. Readers never open an image."""

    def write(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter="\t" if name.endswith(".tsv") else ",").writerows(
                    content
                )
        return path

    return write


@pytest.fixture(scope="session")
def defaults():
    """Composing settings takes longer than reading a small source, so each is composed once."""
    composed = {}

    def defaults(name):
        if name not in composed:
            composed[name] = load([f"data={name}"]).data
        return composed[name]

    return defaults


@pytest.fixture
def read(tmp_path, defaults):
    def read(name, *, with_features=True, partial=False, task="classification", **settings):
        data = defaults(name)
        for key in ("columns", "groups"):
            if key in settings:
                settings[key] = replace(getattr(data, key), **settings[key])
        data = replace(data, **{"root": str(tmp_path), **settings})
        return sources.read(data, task=task, features=with_features, partial=partial)

    return read
