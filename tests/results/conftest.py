"""Run folders with made-up predictions, written by the real recorder."""

import copy

import msgspec
import numpy as np
import pandas as pd
import pytest

from fedad import config
from fedad.results.recorder import record
from fedad.results.run import Run
from fedad.seeds import digest, generator


class Writer:
    def __init__(self, folder, defaults):
        self.folder, self.defaults = folder, defaults

    def config(self, settings):
        """Keys are dotted with two underscores. A value for `agg` replaces the whole group."""
        made = copy.deepcopy(self.defaults)
        for key, value in settings.items():
            *parents, last = key.split("__")
            section = made
            for parent in parents:
                section = section[parent]
            section[last] = value
        return made

    def __call__(
        self,
        skill=1.0,
        validation=0.5,
        people=100,
        classes=("CN", "MCI", "AD"),
        sites=("A", "B"),
        dataset="one",
        split_seed=None,
        facts=None,
        stop=None,
        history=4,
        luck=None,
        skew=None,
        reads_place=0.0,
        **settings,
    ):
        """Write a run whose model is right more often the higher its `skill`.

        Its errors are drawn from the arguments alone. Runs with the same `luck` share them. With
        `skew`, that share of each site's people has a label of its own. `reads_place` is how much
        the model favours that label.
        """
        name = f"run-{digest(settings, dataset, facts, split_seed)[:8]}"
        random = generator(luck or name)
        settings = self.config(settings)
        seed, fold = settings["seed"] if split_seed is None else split_seed, settings["fold"]
        person = np.repeat(np.arange(people), 1 + np.arange(people) % 2)
        part = (generator(dataset, seed).permutation(people)[person] - (fold or 0)) % 5
        site = np.array(sites)[person // len(classes) % len(sites)]
        own = person // len(classes) % len(sites) % len(classes)
        skewed = generator(dataset, "skew").random(people)[person] < (skew or 0)
        dealt = np.array([f"client-{1 + n // 7 % settings['clients']}" for n in person])
        cohort = pd.DataFrame(
            {
                "image": [f"{row}.png" for row in range(len(person))],
                "subject": [f"{n:04}" for n in person],
                "site": site,
                "label": np.array(classes)[np.where(skewed, own, person % len(classes))],
                "role": np.array(["test", "val", "train", "train", "train"])[part],
                "client": site if settings["partition"]["name"] == "site" else dealt,
            }
        )
        if left_out := settings.get("test_site"):
            cohort["role"] = np.where(site == left_out, "test", np.where(part == 1, "val", "train"))
        test = cohort[cohort["role"] == "test"].drop(columns="role")
        cohort = cohort.assign(sex=np.array(["F", "M"])[person // 2 % 2], age=60.0 + person % 29)

        favoured = reads_place * np.eye(len(classes))[own[test.index]]

        def predict(skill):
            truth = test["label"].to_numpy(dtype=str)[:, None] == np.array(classes)
            odds = np.exp(skill * truth + favoured + random.normal(size=truth.shape))
            odds /= odds.sum(axis=1, keepdims=True)
            columns = {f"p_{label}": odds[:, code] for code, label in enumerate(classes)}
            return test.assign(predicted=np.array(classes)[odds.argmax(axis=1)], **columns)

        start = {
            "synthetic": False,
            "pretrained": True,
            "classes": classes,
            "majority": classes[0],
            "data": {
                "id": dataset,
                "test_id": digest(dataset, test["subject"].tolist()),
                "people": people,
                "scans": len(cohort),
            },
            "versions": {"fedad": "0.1.0"},
        } | (facts or {})
        scores = {"loss": 1 - validation, "balanced_accuracy": validation, "auc": 1 - validation}
        end = {"best_round": 2, "rounds": history, "validation": scores, "seconds": {"total": 1.0}}
        rows = [
            {"round": n, "train_loss": 1 / n, "val_loss": 1 / n + random.random() / 5}
            | {"val_balanced_accuracy": validation * (1 - 0.5 / n), "bytes_sent": 2_000_000 * n}
            for n in range(1, history + 1)
        ]
        cross = None
        if settings["setting"] == "isolated":
            clients = sorted(set(cohort["client"]))
            cross = pd.concat(predict(skill / 2).assign(trained_on=own) for own in clients)
            end |= {"best_round": None, "rounds": None, "validation": None}
            end["loops"] = {own: {"validation": scores} for own in clients}
            rows = [row | {"client": own} for own in clients for row in rows]
        try:
            with record(self.folder / name, settings, cohort, start) as recorder:
                recorder.history(rows)
                if stop:
                    raise stop
                recorder.finish(predict(skill), end, cross)
        except BaseException as error:
            if error is not stop:
                raise
        return Run(self.folder / name)


@pytest.fixture(scope="session")
def writer():
    """`writer(folder)(skill=2, clients=5)` writes one run there."""
    defaults = msgspec.json.decode(msgspec.json.encode(config.load([])))
    return lambda folder: Writer(folder, defaults)


@pytest.fixture
def write(writer, tmp_path):
    return writer(tmp_path / "runs")
