import sys

import pytest

from fedad.config import load
from fedad.data import sources
from fedad.errors import ConfigError, DataError

CODE = """
import pandas as pd

def read(root, people=20, pattern="p{}", twice=False):
    frame = pd.DataFrame({
        "subject": [pattern.format(i) for i in range(people)],
        "image": [root / f"{0 if twice else i}.png" for i in range(people)],
        "label": [i % 2 == 1 for i in range(people)],
        "volume": [1.344, None] * (people // 2),
        "dose": ["71,5", "2"] * (people // 2),
    })
    return frame.set_index("subject")

def nothing():
    return None

def broken():
    return {}["key"]
"""


@pytest.fixture
def custom(write, tmp_path, monkeypatch):
    write("own_source.py", CODE)
    for i in range(20):
        write(f"{i}.png")
    monkeypatch.syspath_prepend(tmp_path)

    def custom(name, *settings):
        common = ["data=custom", f"data._target_=own_source.{name}", f"data.root={tmp_path}"]
        return sources.read(load([*common, *settings]).data)

    yield custom
    sys.modules.pop("own_source", None)


def test_a_frame_is_read_like_a_table(custom, tmp_path):
    manifest = custom("read", "data.features=[volume,dose]", "data.where=subject!=p19")
    assert manifest.classes == ("False", "True")
    assert manifest.paths == [tmp_path / f"{i}.png" for i in range(19)]
    assert manifest.features[:2].fillna(-1).to_numpy().tolist() == [[1.344, 71.5], [-1, 2]]


def test_its_arguments_may_be_named_like_another_sources_settings(custom):
    manifest = custom("read", "+data.people=12", "+data.pattern=case{}")
    assert manifest.rows["subject"].tolist() == [f"case{i}" for i in range(12)]


def test_its_rows_get_every_check(custom):
    with pytest.raises(DataError, match=r"row 1: .*0\.png is the same file as in row 0"):
        custom("read", "+data.twice=true")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "returned NoneType. A source returns a pandas DataFrame"),
        (["broken"], r"own_source.py, line \d+\): KeyError"),
        (["read", "+data.colour=red"], "unexpected keyword argument 'colour'"),
        (["read", "data.root=null"], "missing a required argument: 'root'"),
        (["read", "data.table=t.csv"], "no argument named table"),
    ],
)
def test_mistakes_are_explained(custom, arguments, message):
    with pytest.raises((ConfigError, DataError), match=message):
        custom(*arguments)
