import importlib
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fedad
from fedad import fingerprint, plugins
from fedad.config import from_stored, identity, load
from fedad.errors import ConfigError

TINY = ["backbone=mlp", "rounds=1", "data.people=60"]
METHOD = """
import os
from os import system

import fedad
from . import helper

class Damped(fedad.Aggregator):
    def __init__(self, scale=1.0, inner=None):
        self.scale, self.inner = scale, inner

    def server_update(self, mean, context):
        return {name: helper.FACTOR * mean[name] for name in context.weights}, {}

def lazy():
    import mine.late
"""
TARGET = "mine.method.Damped"


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """The user's package `mine`, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plugins, "objects", {})
    (tmp_path / "mine").mkdir()
    files = {"__init__": "", "method": METHOD, "helper": "FACTOR = 1.0", "late": "", "plots": ""}
    for name, text in files.items():
        (tmp_path / "mine" / f"{name}.py").write_text(text)
    yield tmp_path / "mine"
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


def test_arguments_arrive_literally_and_nested_targets_are_built():
    inner = [{"_target_": "fractions.Fraction", "_args_": [1, 4]}]
    built = plugins.instantiate("agg", TARGET, {"scale": "${oc.env:HOME}", "inner": inner})
    assert (built.scale, built.inner) == ("${oc.env:HOME}", [0.25])


def test_a_stored_config_runs_no_resolver():
    stored = identity(load()) | {"output_dir": "${oc.env:HOME}"}
    assert from_stored(stored).output_dir == "${oc.env:HOME}"


@pytest.mark.parametrize(
    ("target", "kwargs", "expected"),
    [
        ("nowhere.Thing", {}, "agg._target_=nowhere.Thing: .*No module named 'nowhere'"),
        ("mine.method.Dampd", {}, "agg._target_=mine.method.Dampd"),
        ("mine.plots.x", {}, "No module named 'absent'"),
        ("mine/method.py", {}, "not a path such as"),
        ("${oc.env:HOME}.x", {}, "not a path such as"),
        (TARGET, {"scal": 2}, "agg: .*unexpected keyword argument 'scal'"),
        (TARGET, {"inner": {"_target_": "mine.no"}}, "agg.inner._target_=mine.no"),
    ],
)
def test_a_bad_target_is_explained(package, target, kwargs, expected):
    (package / "plots.py").write_text("import absent")
    with pytest.raises(ConfigError, match=expected):
        plugins.instantiate("agg", target, kwargs)


@pytest.mark.parametrize(
    ("agg", "allow"),
    [
        ({"_target_": TARGET}, []),
        ({"_target_": TARGET}, ["min", "mine.meth", ""]),
        ({"_target_": "fedad.files.atomic"}, []),
        ({"name": "fedavg", "x": [{"y": {"_target_": TARGET}}]}, []),
        ({"_target_": TARGET, "inner": {"_target_": "fractions.Fraction"}}, ["mine"]),
        ({"a": {"_target_": "json.loads"}, "a._target_": {"_target_": TARGET}}, ["mine"]),
    ],
)
def test_code_that_is_not_allowed_is_not_imported(agg, allow):
    with pytest.raises(ConfigError, match="--allow"):
        plugins.require_allowed({"agg": agg}, allow)
    assert "mine" not in sys.modules


@pytest.mark.parametrize("name", ["os.getcwd", "system", "fedad.train", "Damped.__init__"])
def test_allowing_a_module_does_not_allow_what_it_imports(name):
    plugins.require_allowed({"agg": {"_target_": TARGET}}, ["mine"])
    with pytest.raises(ConfigError, match=f"mine.method.{name}"):
        plugins.require_allowed({"agg": {"_target_": f"mine.method.{name}"}}, ["mine"])


@pytest.mark.parametrize(
    ("file", "counts"),
    [("method", True), ("helper", True), ("late", True), ("__init__", True), ("plots", False)],
)
def test_the_digest_follows_the_imports(package, file, counts):
    def digest():
        return plugins.code_digest(identity(load([f"agg._target_={TARGET}"])))

    before = digest()
    with (package / f"{file}.py").open("a") as source:
        source.write("\nEDITED = 1")
    assert (digest() != before) == counts


def test_an_installed_package_counts_by_its_version(monkeypatch):
    before = fingerprint.module_digest("yaml.safe_load")
    monkeypatch.setattr(fingerprint, "_release", lambda top: "99.0")
    assert fingerprint.module_digest("yaml.safe_load") != before


def test_an_edit_makes_a_new_run_with_the_new_code(package):
    first = fedad.train(*TINY, f"agg._target_={TARGET}")
    assert fedad.train(*TINY, agg=sys.modules["mine.method"].Damped).path == first.path
    (package / "helper.py").write_text("FACTOR = 0.0")
    second = fedad.train(*TINY, f"agg._target_={TARGET}")
    assert second.path != first.path
    assert first.predictions["p_AD"].nunique() > 1 == second.predictions["p_AD"].nunique()


def test_an_edit_before_fedad_first_sees_the_module_is_loaded(package, monkeypatch):
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    method = importlib.import_module("mine.method")
    (package / "helper.py").write_text("FACTOR = 0.5")
    later = (package / "helper.py").stat().st_mtime + 1
    os.utime(package / "helper.py", (later, later))
    load([f"agg._target_={TARGET}"])
    assert method.helper.FACTOR == 0.5


def network(seed=0, slope=0.1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LeakyReLU(slope))


def test_an_object_counts_by_its_settings_weights_and_closure():
    def scaled(factor):
        return lambda outputs, targets: factor * outputs

    def variants():
        nets = [network(), network(seed=1), network(slope=0.2), network().to(torch.bfloat16)]
        factories = [partial(network, 0), partial(network, 1)]
        return [plugins.register(value) for value in (*nets, *factories, scaled(1), scaled(2))]

    assert variants() == variants()
    assert len(set(variants())) == 8


NOTEBOOK = """
import enum, math, threading
from dataclasses import dataclass
from fedad import plugins

class Mode(enum.Enum):
    SOFT = 1

RATE, LOCK = {}, threading.Lock()

def helper(x):
    return math.exp(x * {})

@dataclass
class Mine:
    names: frozenset = frozenset("abcdef")
    mode: Mode = Mode.SOFT

    @property
    def rate(self):
        return [helper(RATE) + {} for _ in (LOCK, Mine)]
"""


def test_a_notebooks_code_counts_and_the_process_does_not():
    def targets(*cells, hash_seed):
        script = "".join(f"{cell}\nprint(plugins.register(Mine()))\n" for cell in cells)
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", script]
        return subprocess.check_output(command, env=environment, text=True).split()

    cells = [NOTEBOOK.format(*numbers) for numbers in ("111", "211", "121", "112")]
    found = targets(*cells, hash_seed="1")
    assert len(set(found)) == 4
    assert targets(cells[-1], hash_seed="2") == found[-1:]


def test_an_object_is_copied_and_reopened_only_by_its_like():
    original = network()
    stored = identity(load([], {"backbone": original}))
    target = stored["backbone"]["_target_"]
    built = plugins.instantiate("backbone", target)
    assert built is not original
    assert torch.equal(built[0].weight, original[0].weight)
    plugins.require_allowed(stored)  # this process has it

    plugins.objects.clear()
    for allow in ([], ["torch"], [network(slope=0.2)]):
        with pytest.raises(ConfigError, match="backbone was a Python object, Sequential"):
            plugins.require_allowed(stored, allow)
    plugins.require_allowed(stored, [network(seed=1)])
    assert plugins.instantiate("backbone", target)[2].negative_slope == 0.1


def test_a_sweep_over_objects():
    @dataclass
    class Scaled(fedad.Aggregator):
        factor: float

        def server_update(self, mean, context):
            return {name: self.factor * mean[name] for name in context.weights}, {}

    loss = nn.CrossEntropyLoss()
    same, zeroed, plain = fedad.sweep(*TINY, agg=[Scaled(1), Scaled(0), "fedavg"], loss=loss)
    assert same.predictions["p_AD"].tolist() == pytest.approx(plain.predictions["p_AD"].tolist())
    assert zeroed.predictions["p_AD"].nunique() == 1
    assert fedad.train(*TINY, agg=Scaled(0), loss=loss).path == zeroed.path


def test_a_table_and_a_tensor_are_objects():
    def train(shift, weight):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({"subject": range(60), "label": ["CN", "AD"] * 30})
        frame["age"] = rng.normal(70 + shift, 5, 60)
        loss = {"_target_": nn.CrossEntropyLoss, "weight": torch.tensor([1.0, weight])}
        return fedad.train("data.features=[age]", backbone="mlp", rounds=1, data=frame, loss=loss)

    first = train(0, 2.0)
    assert len(first.cohort) == 60
    assert train(0, 2.0).path == first.path
    assert len({first.path, train(1, 2.0).path, train(0, 3.0).path}) == 3


@dataclass
class Partway(fedad.Aggregator):
    share: float

    def server_update(self, mean, context):
        return {n: w.lerp(mean[n], self.share) for n, w in context.weights.items()}, {}


def test_a_report_calls_the_users_methods_by_their_names(package):
    def results():
        fedad.report("runs")
        folder = package.parent / "runs" / "report"
        assert "object:" not in (folder / "methods.md").read_text()
        return pd.read_csv(folder / "tables" / "results.csv")

    fedad.sweep(*TINY, agg=[Partway(0.3), Partway(0.9), "fedavg"])
    fedad.train(*TINY, "agg=custom", f"agg._target_={TARGET}")
    table = results()
    assert set(table["Aggregator"]) == {"FedAvg", TARGET, *map(repr, map(Partway, (0.3, 0.9)))}
    assert not {"Code", "own code"} & set(table)

    (package / "helper.py").write_text("FACTOR = 0.5")
    fedad.train(*TINY, "agg=custom", f"agg._target_={TARGET}")
    table = results()
    assert table["own code"][table["Aggregator"] == TARGET].nunique() == 2
