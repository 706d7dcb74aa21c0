import random
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hydra.core.config_store import ConfigStore

from fedad.config import from_stored, identity, load
from fedad.config.compose import Composer, _may_be_timm
from fedad.config.load import load_sweep
from fedad.errors import ConfigError


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("clints=3", "Did you mean clients?"),
        ("+typo=1", "typo is not a setting"),
        ("++data.roott=x", "Did you mean data.root?"),
        ("optimizer=adm", "Did you mean optimizer=adam?"),
        ("backbone=hybird", "Did you mean backbone=hybrid?"),
        ("backbone=custom", "add backbone._target_="),
        ("backbone=resnet18 backbone._target_=a.b", "of backbone=custom, not of backbone=resnet18"),
        ("+backbone.depth=3", "backbone.depth is not a setting"),
        ("loss.gamma=2", "loss.gamma is not a setting"),
        ("momentum=0.9", "optimizer=sgd"),
        ("folds=3 fold=3", "from 0 to 2"),
        ("mu=1", "Did you mean agg.mu?"),
        ("learning_rate=1", "Did you mean lr?"),
        ("agg=fedprx", "Did you mean agg=fedprox?"),
        ("backbone=resnet5", "Did you mean backbone=resnet50?"),
        ("backbone=resnet500", "Did you mean backbone=resnet50?"),
        ("backbone=DenseNet169", "Did you mean backbone=densenet169?"),
        ("backbone=_base", "is unknown"),
        ("view=axail", "coronal or sagittal). Did you mean view=axial?"),
        ("device=gpu", "Did you mean device=cuda?"),
        ("clients=0", "clients must be a whole number of at least 1"),
        ("clients=três", "clients must be a whole number of at least 1"),
        ("clients=", "clients= has no value"),
        ("fold=5", "from 0 to 4 or null"),
        ("lr=nan", "lr must be a number above 0"),
        ("lr=inf", "lr must be a number above 0"),
        ("lr=${nope}", "lr: "),
        ("agg=fedavg +agg.mu=0.1", "setting of agg=fedprox, not of agg=fedavg"),
        ("partition.alpha=1", "setting of partition=dirichlet"),
        ("backbone.name=resnet34", "write backbone=resnet34"),
        ("augment=false", "augment.enabled"),
        ("augment=null", "augment.enabled"),
        ("data.columns=null", "data.columns.image"),
        ("backbone.pool=[stage5]", "backbone.pool must be a non-empty list"),
        ("clients=3,5", "-m"),
        ("experiment=grid", "sweep of 36 runs"),
        ("hydra/launcher=joblib", "add -m"),
        ("--clients 7", "as in clients=7"),
        ("--batch-size=4", "as in batch_size=4"),
        ("--bandwith 5", "--bandwith is not an option"),
        ("clients = 7", "as in clients=7"),
        ("data.root=my scans", "quote"),
        ("~clip", "clip=null"),
        ("--config-dir nowhere", "nowhere is not a folder"),
    ],
)
def test_a_mistake_is_explained(typed, expected):
    with pytest.raises(ConfigError) as caught:
        load(typed.split())
    assert expected in str(caught.value)


def test_any_path_arrives_as_typed():
    rng = random.Random(0)
    for _ in range(15):
        path = "d" + "".join(
            rng.choices([*"ab é漢,=~'\"\\/()[]{}:#*1.", "${", "${lr}", "\\${"], k=10)
        )
        assert load([f"output_dir={path}"]).output_dir == path
        assert load_sweep([], {"cache_dir": path}).points[0].config.cache_dir == path


@pytest.mark.parametrize("text", ["${seed}", "${oc.env:HOME}/x", "a${", "\\${seed}", "a\\\\${b}c"])
def test_typed_text_is_never_interpolated(text):
    keys = ("data.root", "data.columns.label", "data.features", "output_dir", "data.folder")
    typed = {key: text if key != "data.folder" else f"/{text}" for key in keys}
    words = [f"{key}={value}" for key, value in typed.items()]
    custom = ["data._target_=my.source"]
    for config in (load([*custom, *words]), load(custom, typed)):
        data = config.data
        assert {data.root, data.columns.label, *data.features, config.output_dir} == {text}
        assert data.args == {"folder": f"/{text}"}


def test_numbers_and_presets_may_interpolate(preset):
    files = preset(GLOBAL + "output_dir: ${data.root}/runs-${seed}")
    config = load([*files, "data=folder", "data.root=${x}", "seed=3", "table_lr=${lr}"])
    assert (config.output_dir, config.table_lr) == ("${x}/runs-3", config.lr)


@pytest.mark.parametrize(
    ("typed", "rates"),
    [
        ("optimizer=adamw", (1e-4, None)),
        ("agg=scaffold", (0.01, 0.05)),
        ("backbone=mlp", (0.3, None)),
        ("backbone=mlp optimizer=adam", (1e-3, None)),
        ("backbone=mlp optimizer=sgd", (0.3, None)),
        ("data=covid_cxr", (0.015, 0.5)),
        ("data=covid_cxr optimizer=adamw", (1e-3, 3e-3)),
        ("data=covid_cxr backbone=mlp", (0.5, None)),
        ("data=covid_cxr backbone=mlp backbone.weights=none", (3e-3, None)),
        ("data=covid_cxr backbone.weights=none backbone.freeze=stage4", (0.015, 0.5)),
    ],
)
def test_the_default_rates_follow_the_optimizer_the_model_and_the_source(typed, rates):
    config = load(typed.split())
    assert (config.lr, config.table_lr) == rates


def test_a_setting_at_its_default_is_no_part_of_the_identity():
    config = load()
    stored = msgspec.to_builtins(config)
    for later in ("folds", "momentum", "select", "loss", "roles_from", "test_site"):
        del stored[later]
        assert later not in identity(config)
    assert from_stored(stored) == config
    assert identity(load(["folds=3"]))["folds"] == 3


def test_a_target_takes_settings_of_any_type():
    typed = "backbone._target_=my.net +backbone.depth=3 backbone.act={_target_:my.Act,p:0.5}"
    more = ["backbone.sizes=[8,16]", "backbone.args.dropout=0.1", "backbone.note=été à Paris"]
    config = load([*typed.split(), *more, "agg=custom", "agg._target_=my.Agg", "agg.mode=soft"])
    assert (config.backbone.name, config.backbone.target) == ("custom", "my.net")
    assert config.backbone.args == {
        "depth": 3,
        "act": {"_target_": "my.Act", "p": 0.5},
        "sizes": [8, 16],
        "dropout": 0.1,
        "note": "été à Paris",
    }
    assert config.agg == {"name": "custom", "_target_": "my.Agg", "mode": "soft"}


def test_glob_leaves_out_the_template():
    names = {point.config.agg["name"] for point in load_sweep(["agg=glob(*)"]).points}
    assert {"fedavg", "scaffold"} <= names
    assert "custom" not in names


def test_text_stays_text():
    config = load(
        [
            "data=table",
            "data.table=~/a, b.csv",
            "data.classes=[0,01,1.0,true]",
            "data.features=Age (years), Diagnóstico",
            "data.columns.label=2024",
            "patience=None",
        ]
    )
    assert config.data.table == str(Path.home() / "a, b.csv")
    assert config.data.classes == ("0", "01", "1.0", "true")
    assert config.data.features == ("Age (years)", "Diagnóstico")
    assert config.data.columns.label == "2024"
    assert config.patience is None


def test_keywords_equal_overrides():
    settings = {
        "data": "table",
        "data.table": Path("a b.csv"),
        "data.classes": ["a,b", "c]"],
        "augment": {"enabled": False},
        "lr": 1e-5,
        "clip": None,
    }
    typed = "data=table augment.enabled=false lr=0.00001 clip=null data.classes=['a,b','c]']"
    config = load([], settings)
    assert config == load([*typed.split(), "data.table=a b.csv"])
    assert config.data.classes == ("a,b", "c]")


def test_other_timm_networks_work_by_name():
    by_hand = load(["backbone.name=resnet34", "backbone.networks=[resnet34]"])
    assert load(["backbone=resnet34"]) == by_hand
    points = load_sweep(["backbone=densenet121,resnet18"]).points
    assert [point.config.backbone.networks for point in points] == [("densenet121",), ("resnet18",)]


def test_no_timm_model_is_taken_for_a_slip():
    import timm

    presets = Composer().options("backbone")
    names = {*timm.list_models(), *timm.list_pretrained()} - set(presets)
    assert [name for name in names if not _may_be_timm(name, presets)] == []


def test_the_grid_is_the_papers():
    configs = [point.config for point in load_sweep(["experiment=grid"]).points]
    assert [(c.backbone.name, c.agg["name"], c.clients, c.batch_size) for c in configs] == [
        (backbone, agg, clients, batch)
        for backbone in ("resnet50", "densenet169")
        for agg in ("fedavg", "fedavgm", "fedprox")
        for clients in (3, 5, 7)
        for batch in (32, 64)
    ]
    assert {(c.partition.name, c.partition.equal_sizes) for c in configs} == {("dirichlet", True)}


def test_the_command_line_narrows_the_grid():
    fixed = ["+experiment=grid", "backbone=resnet18", "agg=fedprox", "batch_size=8"]
    points = load_sweep([*fixed, "agg.mu=0.5"]).points
    assert [point.name for point in points] == ["clients=3", "clients=5", "clients=7"]
    assert load([*fixed, "agg.mu=0.5", "clients=5"]) == points[1].config


def test_a_list_is_an_axis_unless_the_key_holds_one():
    settings = {"seed": range(2), "data.classes": ["CN", "AD"], "data.features": [["age"], ["sex"]]}
    configs = [point.config for point in load_sweep([], settings).points]
    assert [(c.seed, *c.data.features, *c.data.classes) for c in configs] == [
        (seed, feature, "CN", "AD") for seed in (0, 1) for feature in ("age", "sex")
    ]


def test_an_array_is_a_list():
    settings = {"lr": np.array([0.1, 0.01]), "data.features": np.array(["age", "sex"])}
    configs = [point.config for point in load_sweep([], settings).points]
    assert [(c.lr, *c.data.features) for c in configs] == [(lr, "age", "sex") for lr in (0.1, 0.01)]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("clients=3,0", "In the job: clients=0"),
        ("seed=range(1000000000)", "more than 10,000 jobs"),
        ("seed=range(0)", "has no values"),
        ("seed=range(0,3,0)", "cannot be 0"),
        ("lr=range(0.1,0.3,0.0)", "cannot be 0"),
        ("lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("experiment=null,grid", "only value of experiment"),
    ],
)
def test_a_bad_sweep_is_refused(typed, expected):
    with pytest.raises(ConfigError, match=expected):
        load_sweep(typed.split())


def test_a_launchers_defaults_can_be_overridden():
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    sweep = load_sweep(["hydra/launcher=ray", "hydra.launcher.ray.remote.num_gpus=1"])
    remote = sweep.launcher_config().hydra.launcher.ray.remote
    assert (remote.num_gpus, remote.num_cpus) == (1, 1)


def test_a_missing_launcher_names_its_extra(monkeypatch):
    load()  # which finds Hydra's plugins
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "ray.yaml", raising=False)
    with pytest.raises(ConfigError, match="`ray` extra"):
        load_sweep(["hydra/launcher=ray"])


@pytest.fixture
def preset(tmp_path):
    def write(text, name="mine"):
        (tmp_path / "experiment").mkdir(exist_ok=True)
        (tmp_path / "experiment" / f"{name}.yaml").write_text(text)
        return ["--config-dir", str(tmp_path), f"experiment={name}"]

    return write


GLOBAL = "# @package _global_\n"


@pytest.mark.parametrize("name", ["mine", "grid"])
def test_a_users_preset_is_read_even_under_a_bundled_name(preset, name):
    text = "defaults:\n  - override /agg: fedprox\nclients: 9\ndata:\n  classes: [0, 1]"
    config = load(preset(GLOBAL + text, name))
    assert (config.clients, config.agg["name"], config.data.classes) == (9, "fedprox", ("0", "1"))


def test_a_preset_may_choose_the_launcher_and_the_axes(preset):
    text = (
        "defaults:\n  - override /hydra/launcher: submitit_slurm\n"
        "hydra:\n  launcher:\n    timeout_min: 5\n  sweeper:\n    params:\n      seed: 1,2"
    )
    sweep = load_sweep(preset(GLOBAL + text))
    launcher = sweep.launcher_config().hydra.launcher
    assert (len(sweep.points), launcher.timeout_min, launcher.max_num_timeout) == (2, 5, 10)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("clients: 9", "@package _global_"),
        (GLOBAL + "clints: 9", "Did you mean clients"),
        (GLOBAL + "agg: fedprox", "override /agg: fedprox"),
        (GLOBAL + "clients: [", "mine.yaml"),
        (GLOBAL + "defaults:\n  - override /agg: fedprx", "Did you mean agg=fedprox"),
    ],
)
def test_a_mistake_in_a_preset_is_explained(preset, text, expected):
    with pytest.raises(ConfigError, match=expected):
        load(preset(text))


HOST_APP = """
import dataclasses, hydra
from hydra.core.config_store import ConfigStore
from fedad.config import load

@dataclasses.dataclass
class Own:
    n: int = 1

ConfigStore.instance().store(name="config", node=Own)

@hydra.main(config_name="config", version_base="1.3")
def main(own):
    print("got", load([f"clients={own.n}"]).clients, hydra.compose("config").n)

main()
"""


def test_inside_another_hydra_app(tmp_path):
    (tmp_path / "app.py").write_text(HOST_APP)
    command = [sys.executable, "-W", "error::UserWarning", "app.py", "-m", "n=4,5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if "got" in line] == ["got 4 1", "got 5 1"]


def test_a_regular_expression_is_one_value_in_a_sweep():
    [point] = load_sweep(["data=folder", r"data.pattern=(p\d{2,3})"]).points
    assert point.config.data.pattern == r"(p\d{2,3})"


def test_another_sources_setting_names_that_source():
    with pytest.raises(ConfigError, match="of data=adni or data=bids, not of data=table"):
        load(["data=table", "data.visits=baseline"])


@pytest.mark.parametrize(
    ("settings", "optimizer", "hidden"),
    [
        ("", "sgd", (64,)),
        ("optimizer=sgd lr=0.1", "sgd", (64,)),
        ("lr=0.01", "adam", (50, 50)),
        ("optimizer=adamw", "adamw", (50, 50)),
        ("data=covid_cxr data.root=x", "sgd", (50, 50)),
    ],
)
def test_the_table_recipe_is_for_sgd(settings, optimizer, hidden):
    config = load(["backbone=mlp", *settings.split()])
    assert (config.optimizer, config.backbone.table.hidden) == (optimizer, hidden)
