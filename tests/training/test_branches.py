"""Clients with different inputs, on the synthetic cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import fedad
from fedad.config import load
from fedad.data import dataset as datasets
from fedad.errors import ConfigError, DataError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.training import aggregators

FROZEN = ("backbone.freeze=stage4", "augment.enabled=false", "backbone.standardize=true")
BOTH = ("backbone=multi_input", "data.people=45", "clients=3")
QUICK = (*BOTH, *FROZEN, "backbone.pool=[stem]", "split=none")
MIXED = "withhold=[image=client-1,table=client-2]"
METHODS = [name for name in aggregators.BY_NAME if name != "ridge"]
RIDGE = ("agg=ridge", "backbone.fusion=sum", "backbone.table.hidden=[]")


def trained_alone(loop, state):
    """Each client's parameters after its turn in the next round, and its number of steps."""
    site, found, original = loop.backend.site, {}, loop.backend.site.learner.end

    def end(steps, *rest):
        own = {name: tensor.detach().clone() for name, tensor in site.model.parameters.items()}
        found[site.learner.client] = own, steps
        return original(steps, *rest)

    site.learner.end = end
    return loop.advance(state), found


def by_hand(method, agg, start, trained, steps, shares):
    """A tensor after the first round, from those of the clients that have its input."""
    mean = sum(share * tensor for share, tensor in zip(shares, trained, strict=True))
    change = mean - start
    if method == "fednova":
        per_step = sum(p * (t - start) / n for p, t, n in zip(shares, trained, steps, strict=True))
        return start + float(shares @ steps) * per_step
    if method == "fedavgm":
        return start + agg.server_lr * (1 - agg.beta) * change
    if method in ("fedadam", "fedyogi"):
        old, new = agg.tau**2, change**2
        yogi = old + (1 - agg.beta2) * new * (new - old).sign()
        second = yogi if method == "fedyogi" else agg.beta2 * old + (1 - agg.beta2) * new
        return start + agg.server_lr * (1 - agg.beta1) * change / (second.sqrt() + agg.tau)
    return start + agg.server_lr * change if method == "scaffold" else mean


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cut", ["none", "stem"])
def test_a_branch_is_averaged_over_those_who_have_its_input(make_loop, method, cut):
    uneven = ("partition=dirichlet", "batch_size=4", f"split={cut}", "view=[axial,coronal]")
    lacking = "withhold=[image=client-1,table=client-2,coronal=client-3]"
    loop = make_loop(*QUICK, *uneven, lacking, f"agg={method}")
    start = loop.start()
    after, clients = trained_alone(loop, start)
    holders = {
        "head.image.1.weight.0": ["client-2", "client-3"],
        "head.image.1.weight.1": ["client-2"],
        "head.image.1.bias": ["client-2", "client-3"],
        "table.": ["client-1", "client-3"],
        "head.join": ["client-1", "client-2", "client-3"],
    }
    assert len({steps for _, steps in clients.values()}) > 1
    for name in loop.model.parameters:
        [own] = [who for prefix, who in holders.items() if name.startswith(prefix)]
        sizes = np.array([len(loop.backend.site.clients[client].train) for client in own])
        trained, steps = [clients[c][0][name] for c in own], [clients[c][1] for c in own]
        shares, agg = sizes / sizes.sum(), loop.recipe.aggregator
        due = by_hand(method, agg, start.weights[name], trained, steps, shares)
        assert_close(after.weights[name], due, rtol=1e-4, atol=1e-6)
        assert not torch.equal(due, start.weights[name])
        if method == "scaffold":  # the server's control variate is the mean of the holders'
            learners = loop.backend.site.learner, loop.backend.server.learner
            [states] = [one.states.by_client for one in learners if name in one.side.state]
            assert {client for client in states if name in states[client]} == set(own)
            mean = sum(share * states[c][name] for share, c in zip(shares, own, strict=True))
            assert_close(after.server_state[name], mean, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("cut", [["split=stage2"], ["split=stage1", "u_shaped=true"]])
def test_split_equals_unsplit_with_a_trained_trunk(train, cut):
    settings = (
        *BOTH,
        MIXED,
        "clip=null",
        "rounds=1",
        "agg=fedbn",
        "backbone.table.batch_norm=true",
    )
    assert_close(train(*settings, *cut).weights, train(*settings, "split=none").weights)


@pytest.mark.parametrize("method", ["fedavgm", "scaffold"])
def test_a_branch_that_nobody_trained_in_a_round_stays(make_loop, method):
    settings = ("withhold=[table=client-1|client-2]", "fraction=0.34", "rounds=8", f"agg={method}")
    loop = make_loop(*QUICK, *settings)
    state, seen = loop.start(), set()
    for _ in range(8):
        before, (state, clients) = state, trained_alone(loop, state)
        moved = not torch.equal(before.weights["table.0.weight"], state.weights["table.0.weight"])
        assert moved == ("client-3" in clients)
        seen.add(moved)
    assert seen == {True, False}


@pytest.mark.parametrize("options", [[], RIDGE])
def test_withholding_equals_never_having_had_the_values(make_loop, options):
    def blank(dataset):
        manifest, client = dataset.manifest, dataset.cohort.rows["client"]
        rows = manifest.rows.assign(image=manifest.rows["image"].mask(client == "client-1", ""))
        features = manifest.features.copy()
        features[client == "client-2"] = np.nan
        return replace(dataset, manifest=replace(manifest, rows=rows, features=features))

    loops = make_loop(*QUICK, *options, MIXED), make_loop(*QUICK, *options, edit=blank)
    assert_close(*(loop.advance(loop.start()).weights for loop in loops))
    assert loops[0].encoder.optional
    assert not any(feature.flagged for feature in loops[0].encoder.features)


def test_people_without_a_table_reach_neither_its_weights_nor_its_statistics():
    config = load(
        ["backbone=multi_input", "backbone.weights=none", "backbone.table.batch_norm=true"]
    )
    first, second = (Network(ModelSettings.of(config), 2, table_width=3) for _ in range(2))
    values, present = torch.randn(4, 3), torch.tensor([1.0, 1.0, 0.0, 0.0])
    with_gaps = first.table_signals({"table": values, "has_table": present})["embedding"]
    without = second.table_signals({"table": values[:2]})["embedding"]
    assert_close(with_gaps, torch.cat([without, torch.zeros_like(without)]), rtol=1e-3, atol=1e-4)
    assert_close(first.table[1].running_mean, second.table[1].running_mean)


def test_a_model_trained_alone_ignores_an_input_that_it_never_had(small):
    def scores(*withheld):
        words = small(*QUICK, "setting=isolated", f"withhold=[{','.join(withheld)}]")
        crossed = pd.read_csv(fedad.train(*words).path / "cross_site.csv")
        return crossed[crossed["trained_on"] == "client-1"][["auc", "brier"]]

    for name in ("image", "table"):
        np.testing.assert_allclose(
            scores(f"{name}=client-1"), scores(f"{name}=client-1|client-2|client-3"), atol=1e-5
        )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["withhold=[images=client-1]"], r"\(image, table\)"),
        (["withhold=[image]"], "and its clients"),
        (["withhold=[image=Z]"], "Z is not one of the clients"),
        (["withhold=[image=client-1,table=client-1]"], "client-1 with nothing"),
        (["withhold=[table=client-1]", "backbone=resnet18"], r"\(image\)"),
        (["withhold=[table=client-1]", "backbone=mlp"], "with nothing"),
        (["withhold=[table=client-1]", "privacy.epsilon=1"], "withhold"),
    ],
)
def test_what_cannot_be_withheld_is_refused(small, words, message):
    with pytest.raises(ConfigError, match=message):
        datasets.load(load(small(*BOTH, *words)))


def test_a_stored_model_predicts_and_is_evaluated_without_the_table(small, tmp_path):
    prepared = fedad.prepare(*small(*QUICK), output=tmp_path / "data", export=True)
    table = prepared.path / "slices.csv"
    source = ("data=table", f"data.table={table}", "data.features=[age,sex]")
    words = [word for word in small(*QUICK, *source, MIXED) if "data.people" not in word]
    run = fedad.train(*words)
    due = run.predictions.query("client == 'client-2'")
    bare = fedad.predict(run, *(prepared.path / name for name in due["image"]))
    np.testing.assert_allclose(bare["p_AD"], due["p_AD"], atol=1e-4)
    assert set(bare["missing"]) == {"table"}
    scored = fedad.evaluate(run, "data.features=[]", output_dir=tmp_path / "scored").predictions
    np.testing.assert_allclose(
        scored.set_index("image").loc[due["image"], "p_AD"], due["p_AD"], atol=1e-4
    )

    (tmp_path / "empty.csv").write_text("subject,image,age,sex\nx,,,\n")
    with pytest.raises(DataError, match="neither an image nor a table value"):
        fedad.predict(run, tmp_path / "empty.csv")
