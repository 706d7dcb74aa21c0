"""One person moves every noisy sum by no more than its bound, and moves nothing else."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedad.data.dataset import load as load_dataset
from fedad.data.holdout import ROLES, independent_roles
from fedad.data.people import gather
from fedad.privacy import mechanism

REGRESSION = ["task=regression", "data.columns.label=score"]
SURVIVAL = ["task=survival", "data.columns.label=event", "data.columns.time=days"]
UNCLIPPED = "backbone.table.clip=null"  # so that 1e99 reaches the network, and overflows there


def stranger(role, scans, value, seed=0):
    """Somebody extreme, under the first ID that draws `role`."""
    names = pd.DataFrame({"subject": [f"a{n:02}" for n in range(99)], "site": "", "label": ""})
    roles = independent_roles(gather(names, [""] * 99), seed)
    return pd.DataFrame(
        {
            "subject": names["subject"][roles == ROLES.index(role)].iloc[0],
            "image": [f"{55 + scan}.png" for scan in range(scans)],
            "site": "south",
            "label": "ill",
            "age": value,
            "dose": -value,
            "smoker": np.nan,
            "sex": "UNIQUE-CATEGORY",
            "score": 1e9,
            "event": 1,
            "days": 1e6,
        }
    )


def neighbours(study, monkeypatch, person, settings, images=False):
    """Train without the person, and then with them but with the first run's noisy sums.

    The server then asks the same of both, so each pair of exact sums can be compared.
    """
    add_noise, first, moves = mechanism.add_noise, [], []

    def record(exact, bound, noise_multiplier):
        first.append((exact.clone(), noise_multiplier, add_noise(exact, bound, noise_multiplier)))
        return first[-1][2].clone()

    def replay(exact, bound, noise_multiplier):
        before, noise, noisy = first[len(moves)]
        assert noise == noise_multiplier
        moves.append((exact - before).double().norm().item() / bound)
        return noisy.clone()

    monkeypatch.setattr(mechanism, "add_noise", record)
    without = study.train(*settings, images=images)
    monkeypatch.setattr(mechanism, "add_noise", replay)
    added = study.train(*settings, rows=pd.concat([person, study.rows]), images=images)

    assert len(moves) == len(first)
    assert np.max(moves) <= 1  # which NaN is not
    assert max(moves) > 0.5
    models = [(run.path / "model.safetensors").read_bytes() for run in (without, added)]
    assert models[0] == models[1]
    assert b"UNIQUE-CATEGORY" not in models[1]
    pd.testing.assert_frame_equal(*(r.history.drop(columns="seconds") for r in (without, added)))
    assert without.result["privacy"] == added.result["privacy"]
    return moves


@pytest.mark.parametrize(
    ("role", "scans", "value", "settings"),
    [
        ("train", 1, 1e6, []),
        ("train", 50, 1e6, ["privacy.clip=0.1", "partition=iid", "local_epochs=2"]),
        ("train", 50, 1e6, ["batch_size=8", "partition=dirichlet", "partition.alpha=5"]),
        ("train", 1, 1e99, [UNCLIPPED, "backbone.table.hidden=[4]"]),
        ("train", 50, 1e99, [UNCLIPPED, "batch_size=8", "setting=centralized"]),
        ("train", 2, 1e15, [UNCLIPPED, "agg=scaffold"]),
        ("train", 50, 1e6, ["agg=ridge"]),
        ("train", 1, 1e99, ["agg=ridge", UNCLIPPED]),
        ("train", 50, 1e6, REGRESSION),
        ("train", 1, 1e6, SURVIVAL),
        ("val", 50, 1e6, ["patience=5"]),
        ("test", 50, 1e6, []),
        ("test", 1, 1e6, REGRESSION),
        ("test", 50, 1e6, SURVIVAL),
    ],
)
def test_a_table(study, monkeypatch, role, scans, value, settings):
    moves = neighbours(study, monkeypatch, stranger(role, scans, value), settings)
    if role == "test":  # which is why each role can have the whole budget
        assert np.count_nonzero(moves) == 1


@pytest.mark.parametrize(
    ("scans", "settings"),
    [
        (50, ["backbone.freeze=stage4"]),
        (1, ["agg=ridge", "agg.dimensions=16"]),
        (50, ["backbone.lora=1", "backbone.freeze=stage3", "privacy.trunk_scale=1"]),
        (1, ["backbone.freeze=stage3", "batch_size=64"]),
    ],
)
def test_images(study, monkeypatch, scans, settings):
    neighbours(study, monkeypatch, stranger("train", scans, 1e6), settings, images=True)


@pytest.mark.parametrize(
    "settings", [["partition=iid", "fold=1"], ["partition=dirichlet", "partition.alpha=5"], []]
)
def test_nobody_s_role_or_client_depends_on_the_others(study, settings):
    def places(rows):
        cohort = load_dataset(study.config(*settings, rows=rows)).cohort.rows
        return cohort.drop_duplicates("subject").set_index("subject")[["role", "client"]]

    fewer = places(study.rows.iloc[3:-5])
    pd.testing.assert_frame_equal(places(study.rows).loc[fewer.index], fewer)


def test_rows_that_are_not_finite_count_as_zero():
    rows = torch.tensor([[3.0, 4.0], [torch.nan, 1.0], [torch.inf, 1.0], [0.0, 0.0], [0.1, 0.0]])
    expected = torch.tensor([[0.5994, 0.7992], [0, 0], [0, 0], [0, 0], [0.1, 0]])
    torch.testing.assert_close(mechanism.clip_rows(rows), expected)
