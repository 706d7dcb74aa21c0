"""What the driver learns from sums equals what the pooled rows would give."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fedad.data.features import TableEncoder, summarize
from fedad.errors import RunError
from fedad.objectives import Classification
from fedad.training import sums, table_sums
from fedad.training.client_states import ClientStates


def total(parts):
    summed = sums.RunningSum()
    for part in parts:
        summed.add(part)
    return summed.result()


@pytest.mark.parametrize("seed", range(5))
def test_the_encoder_from_sums_is_that_of_the_summaries(seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "far": 1e9 + random.normal(size=300),
            "gaps": np.where(random.random(300) < 0.7, np.nan, random.normal(size=300)),
            "constant": 0.1,
            "empty": np.nan,
            "kind": random.choice(["a", "b", "c", None], 300, p=[0.6, 0.3, 0.02, 0.08]),
        }
    )
    sites = [[summarize(part)] for _, part in table.groupby(random.integers(40, size=300))]
    vocabulary = table_sums.merge(table_sums.vocabulary_of(own) for (own,) in sites)
    encoder = table_sums.fit_encoder(
        vocabulary,
        total(table_sums.counts_and_totals(own, vocabulary) for own in sites),
        lambda means: total(table_sums.spread(own, vocabulary, means) for own in sites),
        clip=None,
    )
    expected = TableEncoder.fit([own for (own,) in sites], clip=None)
    assert encoder.features[2].scale == 0
    assert np.allclose(encoder.transform(table), expected.transform(table), atol=1e-5)


@pytest.mark.parametrize("classes", [2, 4])
def test_summed_statistics_give_the_pooled_scores(classes):
    random = np.random.default_rng(classes)
    objective = Classification(tuple("abcd"[:classes]))
    targets = random.integers(classes, size=500)
    logits = random.normal(size=(500, classes)) + np.eye(classes)[targets]
    predictions = objective.pool_slices(torch.tensor(logits), 500)
    parts = np.split(np.arange(500), [0, 1, 90])
    summed = total(
        sums.from_numbers(objective.statistics(predictions[p], targets[p])) for p in parts
    )
    scores = objective.scores({name: tensor.numpy() for name, tensor in summed.items()})
    ranked = predictions[:, 1] if classes == 2 else predictions
    assert scores["auc"] == pytest.approx(
        roc_auc_score(targets, ranked, multi_class="ovr"), abs=5e-4
    )
    assert scores["loss"] == pytest.approx(log_loss(targets, predictions))
    assert scores["accuracy"] == np.mean(predictions.argmax(axis=1) == targets)


def test_a_total_never_aliases_its_parts():
    part = {"w": torch.ones(2)}
    assert total([part, part])["w"].tolist() == [2, 2]
    assert part["w"].tolist() == [1, 1]


def test_client_states_go_back_to_a_kept_round_and_miss_a_lost_one(tmp_path):
    states = ClientStates(torch.device("cpu"), tmp_path)
    for number in (1, 2, 3):
        states.put(["a/b"], {"c/d": torch.tensor([number])})
        states.commit(number, keep=[1])
    states.restore(1)
    assert states.by_client == {"a/b": {"c/d": 1}}
    with pytest.raises(RunError, match="after round 2 is missing"):
        states.restore(2)
