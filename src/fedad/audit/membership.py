"""How well a finished model tells its training people from others, by their loss.

An average hides the few who are at risk, so the measure is the true-positive rate at a low
false-positive rate (Carlini et al. 2022).
"""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats

from fedad.audit import findings, reopen
from fedad.audit.findings import Findings
from fedad.config import Config
from fedad.console import progress
from fedad.data.dataset import Dataset
from fedad.errors import DataError
from fedad.results.run import Run
from fedad.seeds import generator
from fedad.training.batches import Arrays, BatchLoader
from fedad.training.trained_model import TrainedModel

RATES = (0.01, 0.05, 0.1)
_DRAWS, _TAIL = 20_000, 0.025


def audit(
    run: Run,
    config: Config,
    client: str | None = None,
    output: Path | None = None,
    allow: Collection[object] = (),
) -> Findings:
    model = TrainedModel.open(run, client, config.device, allow)
    dataset = reopen.dataset(run, config, allow)
    rows = dataset.cohort.rows
    # A site that only tests differs from the others, with or without membership.
    places = [client] if client else list(dataset.cohort.training_clients)
    people = _people(model, dataset, np.flatnonzero(rows["client"].isin(places)))
    members, others = (people.loc[people["member"] == side, "rank"] for side in (True, False))
    if members.empty or others.empty:
        raise DataError("The audit needs people who trained the model and people who did not")

    table = pd.DataFrame(
        {"fpr": rate} | findings.columns("tpr", *true_positive_rate(members, others, rate))
        for rate in RATES
    )
    area, span = _area(members, others)
    table = table.assign(**findings.columns("auc", area, span))
    table = table.assign(members=len(members), others=len(others))
    cells = {
        "False-positive rate": [f"{rate:.2f}" for rate in RATES],
        "True-positive rate [95 % interval]": findings.shown(table, "tpr"),
    }
    if privacy := run.result.get("privacy"):
        growth = np.exp(min(privacy["epsilon"], 100))
        table["tpr_limit"] = (growth * table["fpr"] + privacy["delta"]).clip(upper=1)
        cells[f"Limit at epsilon {privacy['epsilon']:.3g}"] = [f"{v:.3f}" for v in table.tpr_limit]
    paragraphs = [
        f"Telling {len(members):,} training people from {len(others):,} validation and test "
        "people, by the model's loss on all their scans. By chance, the two rates are equal.",
        findings.aligned(cells),
        _verdict(table),
        "This is one simple attack on the final model, so a low rate proves no privacy.",
    ]
    draw = partial(_draw, members=members, others=others, table=table)
    folder = output or run.path / "membership"
    return findings.publish(folder, "membership", table, draw, paragraphs, run.result["synthetic"])


def true_positive_rate(
    members: Collection[float], others: Collection[float], rate: float
) -> tuple[float, list[float]]:
    """The share of members who score below all but `rate` of the others, and its 95 % interval.

    The interval allows for the threshold too: a binomial number of others lie below the true one.
    """
    ordered = np.r_[-np.inf, np.sort(np.asarray(others)), np.inf]
    caught = np.asarray(np.searchsorted(np.sort(np.asarray(members)), ordered))
    count = len(members)
    random = generator("membership")
    below = random.binomial(len(others), rate, _DRAWS)
    low = random.beta(caught[below] + 1e-9, count - caught[below] + 1)
    high = random.beta(caught[below + 1] + 1, count - caught[below + 1] + 1e-9)
    point = np.interp(rate * (len(others) + 1), np.arange(len(ordered)), caught) / count
    return float(point), [float(np.quantile(low, _TAIL)), float(np.quantile(high, 1 - _TAIL))]


@torch.no_grad()
def _people(model: TrainedModel, dataset: Dataset, rows: np.ndarray) -> pd.DataFrame:
    """Each person's mean loss as a rank among those with the same label, since labels differ."""
    manifest, objective = dataset.manifest, model.objective
    has_image = (manifest.rows["image"] != "").to_numpy()
    arrays = Arrays.of(has_image, dataset.pixels, manifest.features, model.encoder)
    loader, outputs = BatchLoader(arrays, model.hardware.device), []
    with progress("Predicting", len(rows) * loader.slices) as advance:
        for batch in loader.inference_batches(rows):
            outputs.append(model.network(batch).cpu().double())
            for _ in outputs[-1]:
                advance()
    targets = torch.from_numpy(objective.targets(manifest)[rows].repeat(loader.slices, axis=0))
    losses = objective.loss(torch.cat(outputs), targets).view(len(rows), -1).mean(dim=1)
    scans = pd.DataFrame(
        {
            "loss": losses.nan_to_num(torch.inf).numpy(),
            "label": manifest.strata.to_numpy()[rows],
            "member": dataset.cohort.rows["role"].to_numpy()[rows] == "train",
        }
    )
    people = scans.groupby(dataset.person[rows]).agg(
        {"loss": "mean", "label": "first", "member": "first"}
    )
    random = generator("membership ties")
    people = people.iloc[random.permutation(len(people))]
    by_label = people.groupby("label")["loss"]
    ranks = by_label.rank(method="first") - random.random(len(people))
    return people.assign(rank=ranks / by_label.transform("size"))


def _area(members: pd.Series, others: pd.Series) -> tuple[float, list[float]]:
    """The AUC, with an interval that is exact under chance and wide away from it."""
    pairs = len(members) * len(others)
    area = stats.mannwhitneyu(others, members).statistic / pairs
    reach = stats.norm.ppf(1 - _TAIL) * np.sqrt((len(members) + len(others) + 1) / 12 / pairs)
    return area, [max(area - reach, 0), min(area + reach, 1)]


def _verdict(table: pd.DataFrame) -> str:
    """It rests on the lowest rate that so many others can establish."""
    known = table[(1 - table["fpr"]) ** table["others"] < _TAIL / 2]
    area = f"The attack's AUC is {findings.shown(table, 'auc')[0]}."
    if known.empty:
        found = "Too few people are held out to establish so low a false-positive rate."
    elif (row := known.iloc[0])["tpr_low"] > row["fpr"]:
        return (
            f"The model exposes its training people: {row['tpr']:.0%} are recognised at "
            f"{row['fpr']:.0%} false positives. {area} Train less, or set privacy.epsilon."
        )
    else:
        found = f"At {row['fpr']:.0%} false positives, the attack is not clearly above chance."
    if table["auc_low"].iloc[0] > 0.5:
        return f"{found} On the whole, though, training people have the lower loss. {area}"
    return f"{found} {area}"


def _draw(figure: Figure, members: pd.Series, others: pd.Series, table: pd.DataFrame) -> None:
    figure.set_size_inches(3.5, 3)
    axes, thresholds = figure.subplots(), np.sort(others)
    rates = np.arange(1, len(others) + 1) / (len(others) + 1)
    axes.plot(rates, np.searchsorted(np.sort(members), thresholds) / len(members), label="Attack")
    axes.vlines(table["fpr"], table["tpr_low"], table["tpr_high"], alpha=0.5)
    axes.plot([1e-3, 1], [1e-3, 1], "--", color="#888888", label="Chance")
    if "tpr_limit" in table:
        axes.plot(table["fpr"], table["tpr_limit"], "_", color="#A33A00", label="Privacy's limit")
    axes.set(xscale="log", yscale="log", xlim=(5e-3, 1), ylim=(5e-3, 1.1))
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.legend(loc="lower right")
