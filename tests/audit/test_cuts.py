from dataclasses import replace
from itertools import accumulate

import numpy as np
import pandas as pd
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import fedad
from fedad import cli
from fedad.audit import costs
from fedad.audit.profiler import Step, StepProfiler
from fedad.audit.speeds import Speeds
from fedad.config import STAGES, load
from fedad.data import dataset as datasets
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.split import SplitModel
from fedad.objectives import Classification
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.client import Client
from fedad.training.hardware import Hardware
from fedad.training.learner import Learner
from fedad.training.recipe import Recipe
from fedad.training.server_half import Reply

CPU = torch.device("cpu")
COUNTED = ["bytes_sent", *costs.BYTES]


def assert_bytes_match(settings):
    config = load(settings)
    precision = Hardware.choose(config).precision
    (cost,) = costs.estimate(config, datasets.load(config), precision, [config.split])
    predicted = cost.row(Speeds())
    counted = fedad.train(*settings).history[COUNTED].mean().round()
    assert {name: predicted[name] for name in COUNTED} == counted.to_dict()
    assert predicted["bytes_sent"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        "split=none agg=scaffold",
        "split=stem backbone.freeze=stem precision=bf16 oversample=false",
        "split=stage1 quantize=true local_epochs=2 splitfed=v2",
        "split=stage2 u_shaped=true preprocess.slices=2 agg=scaffold backbone=multi_input",
        "split=stage3 fraction=0.5 rounds=3 clients=3 backbone=multi_input quantize=true",
        "split=stage4 u_shaped=true quantize=true precision=bf16 agg=fedbn",
        "split=stage2 backbone=hybrid backbone.networks=[resnet10t,densenet121] "
        "backbone.freeze=stage4 backbone.pool=[stage1,stage3] backbone.both_polarities=true",
    ],
)
def test_bytes_are_those_that_a_run_counts(tiny, settings):
    assert_bytes_match([*tiny, *settings.split()])


def test_bytes_match_when_people_and_whole_clients_lack_images(tiny, write_scans, tmp_path):
    data = write_scans(tmp_path, 16, pictured=lambda person: person % 2 and person % 3)
    assert_bytes_match([*tiny, *data, "backbone=multi_input", "partition=site", "split=stage1"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_bytes_match_on_a_gpu(tiny, precision):
    assert_bytes_match([*tiny, "device=cuda", f"precision={precision}", "u_shaped=true"])


def loader_and_batch(size, side):
    arrays = Arrays(
        np.ones(size, bool), np.ones((size, 1, side, side), "f2"), targets=np.zeros(size, int)
    )
    loader = BatchLoader(arrays, CPU)
    return loader, next(loader.inference_batches(np.arange(size)))


def test_flops_are_those_of_a_real_step_and_the_two_sides_add_up(tiny):
    config = load([*tiny, "backbone.freeze=stem", "augment.enabled=false"])
    loader, batch = loader_and_batch(2, 32)
    network = Network(ModelSettings.of(config), 3)
    with FlopCounterMode(display=False) as counter:
        network(batch).sum().backward()
    with FlopCounterMode(display=False) as stem:
        network.advance(network.enter(batch), ["stem"])

    profiler = StepProfiler(ModelSettings.of(config), Classification(("a", "b", "c")), 0, "fp32")
    steps = [
        profiler.step(costs.at_cut(Recipe.of(config), cut), loader, batch)
        for cut in ("none", *STAGES)
    ]
    assert {step.client_flops + step.server_flops for step in steps} == {counter.get_total_flops()}
    assert steps[0].server_flops == 0
    assert steps[0].client_parameters == sum(p.numel() for p in network.parameters())
    assert (steps[1].client_flops, steps[1].trained_parameters) == (stem.get_total_flops(), 0)
    assert np.all(np.diff([step.client_flops for step in steps[1:]]) > 0)


class Elsewhere:
    """A server that takes none of this process's memory."""

    def learn(self, packet, wanted, labels, loss_scale):
        zero = torch.zeros(())
        return Reply({name: torch.ones_like(packet[name]) for name in wanted}, zero), zero

    def step(self, overflow):
        pass


def test_memory_is_close_to_what_the_allocator_hands_out(tiny):
    config = load([*tiny, "split=stage2"])
    loader, batch = loader_and_batch(16, 64)
    model = SplitModel(
        Network(ModelSettings.of(config), 3).run_on(CPU, torch.float32),
        config.split,
        config.u_shaped,
    )
    recipe, hardware = Recipe.of(config), Hardware(CPU, "fp32")
    learner = Learner(model.client, model.norms, recipe.aggregator, recipe.optimizer, hardware)
    objective = Classification(("a", "b", "c"))
    client = Client(model, learner, Elsewhere(), loader, recipe, objective, hardware)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(2):
            client.step({name: tensor.clone() for name, tensor in batch.items()})
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    real = peak + sum(tensor.nbytes for tensor in model.client.state.values())
    predicted = (
        StepProfiler(ModelSettings.of(config), Classification(("a", "b", "c")), 0, "fp32")
        .step(Recipe.of(config), loader, batch)
        .client_memory
    )
    # Kernels have scratch space of their own, which no shape reveals.
    assert predicted == pytest.approx(real, rel=0.15)


def test_cached_features_cost_an_unsplit_client_next_to_nothing(tiny):
    config = load([*tiny, "backbone.freeze=stage4", "augment.enabled=false"])
    (cost,) = costs.estimate(config, datasets.load(config), "fp32", ["none"])
    # The classifier alone: its product, and the gradient of its weights.
    assert cost.row(Speeds())["client_flops_per_sample"] == 2 * (2 * 512 * 3)


def test_volumes_send_what_their_shape_says(tiny):
    config = load([*tiny, "view=volume", "split=stage1"])
    loader = BatchLoader(Arrays(np.ones(1, bool), np.ones((1, 1, 91, 109, 91))), CPU)
    batch = dict.fromkeys(("targets", "person"), torch.zeros(2).long())
    batch["image"] = torch.empty(2, 1, 91, 109, 91)
    step = StepProfiler(ModelSettings.of(config), Classification(("a", "b", "c")), 0, "bf16").step(
        Recipe.of(config), loader, batch
    )
    assert step.bytes_cut_down == 2 * (64 * 23 * 28 * 23) * 2


def test_round_time_by_hand(tiny):
    step = Step(10, 10**9, 4 * 10**9, 10**6, 10**6, 1, 0, 0, 0, bytes_model=10**6)
    work = [costs.Work(20, 2, step), costs.Work(10, 1, step)]
    speeds = Speeds(bandwidth=8, latency=100, client_speed=1, server_speed=4)
    side_by_side = costs.Cost(Recipe.of(load(tiny)).cut, work, {(0, 1): 1.0})
    first, second = 2 + 2 + 5 + 0.3, 1 + 1 + 3 + 0.2
    assert side_by_side.seconds(speeds) == pytest.approx(first)
    assert side_by_side.seconds(replace(speeds, server_speed=0.04)) == pytest.approx(300)
    in_turn = replace(side_by_side, cut=Recipe.of(load([*tiny, "splitfed=v2"])).cut)
    assert in_turn.seconds(speeds) == pytest.approx(first + second)
    alternating = replace(side_by_side, shares={(0,): 0.25, (1,): 0.75})
    assert alternating.seconds(speeds) == pytest.approx(0.25 * first + 0.75 * second)


def test_the_command_needs_no_weights_or_pixels_and_writes_its_findings(tiny, tmp_path, capsys):
    settings = [*tiny, f"backbone.weights={tmp_path}/absent.safetensors", "u_shaped=true"]
    settings.append(f"cache_dir={tmp_path}/cache")
    assert cli.main(["cuts", *settings, "--bandwidth", "10", "--output", str(tmp_path)]) == 0
    table = pd.read_csv(tmp_path / "cuts.csv")
    assert table["cut"].tolist() == ["none", *STAGES]
    assert table.at[1, "bytes_cut_up"] > 0 == table.at[0, "bytes_cut_up"]
    assert (tmp_path / "cuts.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "cache").exists()
    printed = capsys.readouterr().out
    assert "10 Mbit/s" in printed and "Synthetic" in printed and "stem are frozen" in printed


def test_flat_pictures_get_no_costs_of_volumes(tiny, write_scans, tmp_path):
    with pytest.raises(DataError, match="volume"):
        fedad.cuts(*tiny, *write_scans(tmp_path, 16), "view=volume")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "mlp"}, "no image stages"),
        ({"setting": "centralized"}, "setting=federated"),
        ({"bandwidth": 0}, "bandwidth"),
        ({"client_speed": float("nan")}, "client_speed"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        fedad.cuts(**settings)
