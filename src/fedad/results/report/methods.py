"""A methods paragraph, written from the runs' own settings."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import pandas as pd

from fedad.results.metrics import RESAMPLES
from fedad.results.report import factors
from fedad.results.report.study import Study
from fedad.results.report.trial import Settings
from fedad.results.wording import natural, series

_OPTIMIZERS = {"adam": "Adam", "sgd": "SGD"}
_PARTITIONS = {"iid": "at random", "dirichlet": "with Dirichlet label skew", "site": "by site"}
_MOST_VALUES = 8


class _Configurations:
    def __init__(self, members: Sequence[Settings]) -> None:
        self.members = members

    def __bool__(self) -> bool:
        return bool(self.members)

    def where(self, key: str, holds: Callable[[Hashable], bool] = bool) -> "_Configurations":
        return _Configurations([one for one in self.members if holds(one.get(key))])

    def either(self, key: str, word: str = "or") -> str:
        return _either((factors.shown(key, one[key]) for one in self.members if key in one), word)

    def qualified(self, clause: str, key: str, holds: Callable[[Hashable], bool] = bool) -> str:
        """The clause if it is true of any configuration, limited if it is not true of all."""
        some = self.where(key, holds)
        if not some:
            return ""
        return clause.format(some.either(key)) + self.limit(some)

    def limit(self, some: "_Configurations") -> str:
        if len(some.members) == len(self.members):
            return ""
        names = {one.get("backbone.name") for one in some.members}
        if len(self.where("backbone.name", names.__contains__).members) == len(some.members):
            return f" (for {some.either('backbone.name', 'and')})"
        return " (in some configurations)"


def paragraph(study: Study, compared: bool) -> str:
    every = _Configurations([group.settings for group in study.groups])
    parts = [_data(study, every), _models(study, every), _federation(study, every)]
    parts += [_training(every), _statistics(study, compared)]
    return " ".join(sentence for part in parts for sentence in part if sentence)


def _data(study: Study, every: _Configurations) -> list[str]:
    data = study.facts.data
    kind = "a synthetic data set" if "synthetic" in study.marks else "a data set"
    size = f"{data.scans:,} scans of {data.people:,} people" if data.people and data.scans else ""
    splits = {
        "hold-out": f"training, validation and test sets{_shares(study)}",
        "cross-validation": "five folds, each with its own validation people",
    }
    ways = _either(splits[str(one["evaluation"])] for one in every.members)
    seeds = _either((trial.seed for trial in study.trials), "and")
    several = len({trial.seed for trial in study.trials}) > 1
    return [
        f"We used {kind}{f' of {size}' if size else ''}, labelled {_list(study.facts.classes)}.",
        f"People, not scans, were split into {ways}, stratified by label, with "
        f"{'seeds' if several else 'seed'} {seeds}.",
    ]


def _shares(study: Study) -> str:
    """As they came out, which in a small cohort can be far from what the split aims at."""
    cohorts = [t.run.cohort for t in study.trials if t.fold is None and t.run.cohort is not None]
    if not cohorts:
        return ""
    roles = pd.concat(cohort.drop_duplicates("subject")["role"] for cohort in cohorts)
    shares = [f"{100 * (roles == role).mean():.0f}" for role in ("train", "val", "test")]
    return f" ({series(shares)} %)"


def _models(study: Study, every: _Configurations) -> list[str]:
    images = every.where("backbone.networks", lambda networks: networks != "[]")
    starts = {"imagenet": "ImageNet weights", "none": "random weights"}
    origins: dict[str, list[Settings]] = {}
    for group in study.groups:
        if group.settings in images.members:
            weights = (
                "none" if "not pretrained" in group.marks else group.settings["backbone.weights"]
            )
            origins.setdefault(starts.get(str(weights), "given weights"), []).append(group.settings)
    sentences = [f"We evaluated {every.either('backbone.name', 'and')} models."]
    if images:
        start = _list([text + images.limit(_Configurations(own)) for text, own in origins.items()])
        shapes = _either(
            "volumes"
            if one.get("view") == "volume"
            else f"images of {one['image_size']} pixels a side"
            for one in images.members
        )
        frozen = images.qualified(
            ", frozen up to {}", "backbone.freeze", lambda stage: stage not in ("none", "auto")
        )
        stem = images.where("backbone.freeze", "auto".__eq__).where(
            "backbone.weights", "none".__ne__
        )
        frozen += f", with a frozen stem{images.limit(stem)}" if stem else ""
        sentences.append(f"Image networks read {shapes} and started from {start}{frozen}.")
        steps = [
            images.qualified("bias-corrected and registered to MNI space", "preprocess.register"),
            images.qualified("cut into {} slices", "preprocess.slices", lambda n: n != 1),
        ]
        sentences.append(f"Each scan was {_list(steps)}." * any(steps))
    if tables := every.where("backbone.reads_table"):
        widths = _either(str(one["data.features"]).count(",") + 1 for one in tables.members)
        sentences.append(
            f"The table branch read {widths} clinical variable{'s' * (widths != '1')}, imputed "
            "and scaled from training rows only."
        )
    return sentences


def _federation(study: Study, every: _Configurations) -> list[str]:
    sentences = []
    if apart := [group for group in study.groups if group.settings["setting"] != "centralized"]:
        ways = _either(
            _PARTITIONS.get(str(group.settings["partition.name"]), "")
            + (f" (alpha {alpha})" if (alpha := group.settings.get("partition.alpha")) else "")
            for group in apart
        )
        clients = _either(group.clients for group in apart)
        sentences.append(f"People were assigned to {clients} clients {ways}.")
    if federated := every.where("setting", "federated".__eq__):
        share = federated.either("fraction")
        who = "every client" if share in ("1", "1.0") else f"a share of {share} of the clients"
        epochs = federated.either("local_epochs")
        equally = federated.qualified(
            ", with equal weights for all clients", "weighting", lambda kind: kind == "uniform"
        )
        sentences.append(
            f"In each round of federated training, {who} trained for {epochs} local "
            f"epoch{'s' * (epochs != '1')}, and the models were combined by "
            f"{_either(map(_aggregator, federated.members))}{equally}."
        )
        cut = federated.where("split", "none".__ne__)
        extras = cut.qualified(", with labels kept at the client", "u_shaped")
        extras += cut.qualified(", with 8-bit activations and gradients", "quantize")
        sentences.append(
            f"Networks were split between client and server after {cut.either('split')}"
            f"{federated.limit(cut)}, as in SplitFed {cut.either('splitfed')}{extras}." * bool(cut)
        )
    if every.where("setting", "centralized".__eq__):
        sentences.append("Centralized training pooled all training data.")
    if every.where("setting", "isolated".__eq__):
        sentences.append("In isolated training, each client trained and tested a model of its own.")
    return sentences


def _aggregator(settings: Settings) -> str:
    own = [key for key in settings if key.startswith("agg.") and key != "agg.name"]
    values = ", ".join(f"{key.removeprefix('agg.')} {settings[key]}" for key in own)
    return f"{factors.shown('agg.name', settings['agg.name'])}{f' ({values})' if own else ''}"


def _training(every: _Configurations) -> list[str]:
    optimizers = _either(_OPTIMIZERS.get(str(one["optimizer"]), "") for one in every.members)
    tables = every.where("backbone.reads_table")
    images = every.where("backbone.networks", lambda networks: networks != "[]")
    details = [
        f"a learning rate of {every.either('lr')}",
        tables.qualified("a rate of {} for the table branch", "table_lr"),
        every.qualified("a one-cycle schedule", "schedule", lambda kind: kind == "onecycle"),
        every.qualified("weight decay {}", "weight_decay"),
        f"batches of {every.either('batch_size')}",
        every.qualified("gradient norms clipped at {}", "clip"),
        images.qualified("image augmentation", "augment.enabled"),
        every.qualified("random oversampling of rarer classes in training data", "oversample"),
    ]
    stopping = every.qualified(
        ", stopping after {} rounds without a lower validation loss", "patience"
    )
    return [
        f"We trained with {optimizers}, {_list(details)}.",
        f"Training ran for at most {every.either('rounds')} rounds{stopping}, and the round with "
        "the lowest validation loss gave the model that was tested.",
    ]


def _statistics(study: Study, compared: bool) -> list[str]:
    classes, versions = study.facts.classes, [t.facts.versions for t in study.trials]
    used = {name: {v[name] for v in versions if name in v} for name in ("fedad", "torch")}
    software = _list([f"{name} {_either(found, 'and')}" for name, found in used.items() if found])
    return [
        f"F1 and AUC take {classes[1]} as the positive class."
        if len(classes) == 2
        else "F1 and one-against-rest AUC are macro averages.",
        study.pooling.replace(" are ", " were ").strip(),
        f"Intervals are 95 % percentile intervals from {RESAMPLES:,} bootstrap resamples of people."
        * any(group.repeats for group in study.groups),
        "Balanced accuracies were compared on the same test people by paired permutation tests, "
        "with Holm's correction at the 5 % level." * compared,
        f"We used {software}." * bool(software),
    ]


def _either(values: Iterable[object], word: str = "or") -> str:
    texts = sorted({str(value) for value in values}, key=natural)
    if len(texts) > _MOST_VALUES and all(text[0].isdigit() for text in texts):
        return f"{texts[0]} to {texts[-1]}"
    return series(texts, word)


def _list(items: Iterable[str]) -> str:
    return series([item for item in items if item])
