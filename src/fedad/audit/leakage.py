"""What a careless split would have scored. This is the only code that splits by image."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fedad import pipeline, provenance
from fedad.audit.findings import Findings, aligned, columns, publish, shown
from fedad.config import Config
from fedad.console import say
from fedad.data import dataset as datasets
from fedad.data.dataset import Dataset
from fedad.data.people import gather
from fedad.data.splitting import SplitSettings, split
from fedad.errors import ConfigError
from fedad.results.estimates import LEVEL, Predictions, chance_p, estimate
from fedad.results.report.figure import COLOURS, GUIDE
from fedad.results.run import Run
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.scoring import client_matters
from fedad.results.wording import series
from fedad.seeds import generator

_SCAN = "#"  # between a person's ID and the number of their scan


def audit(config: Config) -> Findings:
    if config.search:
        raise ConfigError("A leakage audit compares test scores: leave out search=true.")
    pipeline.check_model(config)
    true = datasets.load(config)
    provenance.warm_start(config, true)  # the control runs draw other roles on purpose
    folder = provenance.run_folder(config, true.key, len(true.cohort.clients), "leakage")
    config = msgspec.structs.replace(config, output_dir=str(folder))
    by_person = {"true": true, "shuffled": shuffle_labels(true, config)}
    variants = {("person", labels): dataset for labels, dataset in by_person.items()}
    if len(gather(true.manifest.rows, true.fingerprints)) < len(true.labels):
        variants |= {
            ("image", labels): split_by_image(d, config) for labels, d in by_person.items()
        }

    rows = []
    for number, ((unit, labels), dataset) in enumerate(variants.items(), start=1):
        say(f"Run {number} of {len(variants)}: split by {unit}, {labels} labels")
        run = pipeline.run(config, dataset, audit="leakage")
        rows.append({"split_by": unit, "labels": labels} | _assess(run, unit))
        say("")
    table = pd.DataFrame(rows)
    scorer = scorer_for(run.result)
    paragraphs = [_describe(scorer, table), "\n".join(_verdict(scorer, table))]
    draw = partial(_draw, scorer, table)
    return publish(folder, "leakage", table, draw, paragraphs, true.manifest.synthetic)


def shuffle_labels(dataset: Dataset, config: Config) -> Dataset:
    """Deal the people's labels out anew. Each keeps one label, which says nothing about them."""
    manifest = dataset.manifest
    people = gather(manifest.rows, dataset.fingerprints)
    # Each person's first row with their usual label stands for them.
    usual = np.unique(manifest.rows["label"], return_inverse=True)[1] == people.label[people.of_row]
    rows = np.flatnonzero(usual)[np.unique(people.of_row[usual], return_index=True)[1]]
    dealt = generator(config.seed, "shuffled labels").permutation(rows)[people.of_row]
    targets = manifest.rows.filter(["label", "time"]).iloc[dealt].reset_index(drop=True)
    manifest = replace(manifest, rows=manifest.rows.assign(**targets))
    cohort = split(manifest, dataset.fingerprints, config.part(SplitSettings))
    return replace(dataset, manifest=manifest, cohort=cohort)


def split_by_image(dataset: Dataset, config: Config) -> Dataset:
    """Take every scan for another person's, in validation too, and overlook identical images."""
    rows = dataset.manifest.rows
    number = rows.sort_values("image", kind="stable").groupby("subject").cumcount() + 1
    renamed = rows.assign(subject=rows["subject"] + _SCAN + number.astype(str), role="")
    manifest = replace(dataset.manifest, rows=renamed)
    settings = msgspec.structs.replace(config.part(SplitSettings), roles_from=None)
    cohort = split(manifest, [""] * len(rows), settings)
    return replace(dataset, manifest=manifest, cohort=cohort)


def _assess(run: Run, unit: str) -> dict[str, Any]:
    """A run split by image takes its scans for independent, so the intervals are made anew."""
    assert run.predictions is not None and run.cohort is not None

    def people(rows: pd.DataFrame) -> pd.Series:
        return rows["subject"].str.rpartition(_SCAN)[0] if unit == "image" else rows["subject"]

    tested = people(run.predictions)
    trained = people(run.cohort[run.cohort["role"] == "train"])
    scorer, table = scorer_for(run.result), run.predictions.assign(subject=np.asarray(tested))
    by_client = client_matters(run.path, run.config, run.result)
    predictions = Predictions.of(scorer, table, by_client)
    intervals = estimate(scorer, predictions).stored()["intervals"]
    row = {"people": tested.nunique(), "scans": len(tested), "seen": tested.isin(trained).mean()}
    for name in _metrics(scorer):
        row |= columns(name, run.result["test"][name], intervals[name])
        row[f"{name}_chance"] = run.result["baseline"][name]
    chance = {f"{name}_chance": level for name, level in scorer.chance.items()}
    # Even shuffled labels differ in their mix from client to client, which a model can learn.
    within, name = estimate(scorer, predictions, "within"), scorer.tested[0]
    row |= columns("within", within.scores[name], within.interval(name))
    row |= {"within_by": predictions.strata_name, "within_p": chance_p(scorer, within)}
    return row | chance | {"best_round": run.result["best_round"], "run": run.path.name}


def _metrics(scorer: Scorer) -> list[str]:
    return list(dict.fromkeys([scorer.headline, *scorer.tested, scorer.main[0]]))


def _describe(scorer: Scorer, table: pd.DataFrame) -> str:
    chance = [
        f"{scorer.chance[n]:.3f} in {scorer.noun(n)}"
        for n in _metrics(scorer)
        if n in scorer.chance
    ]
    cells = {
        "Split by": table["split_by"],
        "Labels": table["labels"],
        "Seen": table["seen"].map("{:.0%}".format),
        **{scorer.title(name): shown(table, name) for name in _metrics(scorer)},
    }
    if strata := max(table["within_by"], key=len):
        cells[f"{scorer.title(scorer.tested[0])} within {strata}"] = shown(table, "within")
    return (
        f"Test scores [95 % interval over people]\n{aligned(cells)}\n"
        f"Chance is {series(chance)}.\n"
        "Seen: test scans of a person who is also in training."
    )


def _verdict(scorer: Scorer, table: pd.DataFrame) -> Iterator[str]:
    scores = table.set_index(["split_by", "labels"])
    low, gain = scores["within_low"], scores[scorer.headline]
    above = scores["within_p"] < LEVEL
    if low.isna().any():
        yield "The test set is too small to tell a score from chance."
    elif above["person", "shuffled"]:
        yield (
            "Shuffled labels score above chance even when split by person. Luck does that for a "
            "few seeds in a hundred: if others agree, look for one person under several IDs."
        )
    else:
        yield "Split by person, shuffled labels score no better than chance, as they should."
    if len(table) == 2:
        yield (
            "Every person has one image, so a split by image is a split by person and was not "
            "trained. If people do have several, check data.columns.subject."
        )
        return
    if above["image", "shuffled"]:
        yield "Split by image, shuffled labels score above chance: the model recognises people."
    elif low.notna().all():
        yield (
            "Split by image, shuffled labels are not clearly above chance. This model has not "
            "been shown to recognise people; one that trains for longer may."
        )
    if pd.notna(change := gain["image", "true"] - gain["person", "true"]):
        yield (
            f"With true labels, splitting by image changes {scorer.noun(scorer.headline)} by "
            f"{change:+.3f}, on another test set. Only the split by person says how new patients "
            "would fare."
        )


def _draw(scorer: Scorer, table: pd.DataFrame, figure: Figure) -> None:
    figure.set_size_inches(5, 2.3)
    names = _metrics(scorer)[:2]
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for place, (unit, own) in enumerate(table.groupby("split_by", sort=False)):
            at, colour = np.arange(2) + 0.2 * place - 0.1, COLOURS[place]
            axes.vlines(at, own[f"{name}_low"], own[f"{name}_high"], color=colour)
            axes.plot(at, own[name], "os"[place], color=colour, label=f"split by {unit}")
        axes.axhline(table.at[0, f"{name}_chance"], **GUIDE, label="chance")
        axes.set_xticks([0, 1], ["true labels", "shuffled labels"])
        axes.set(title=scorer.title(name), xlim=(-0.5, 1.5))
        if scorer.chance.get(name):  # a share, unlike an error or a correlation
            axes.set_ylim(0, 1.02)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
