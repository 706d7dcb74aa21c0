"""Which settings an experiment varied, and what to call them."""

from collections.abc import Hashable, Sequence

from fedad.results.report.runs import Settings
from fedad.results.wording import natural

# The design's main axes, in the order of a table's columns. One that varies is always shown.
TITLES = {
    "backbone.name": "Backbone",
    "setting": "Setting",
    "agg.name": "Aggregator",
    "partition.name": "Partition",
    "clients": "Clients",
    "privacy.epsilon": "Epsilon",
    "batch_size": "Batch size",
    "evaluation": "Evaluation",
    "code": "Code",
}
ABSENT = "\N{EN DASH}"
_PHRASES = {"clients": "{} clients", "batch_size": "batch {}", "privacy.epsilon": "epsilon {}"}
_CLAUSES = {"setting": "{} training", "partition.name": "the {} partition"}
_NAMES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "densenet169": "DenseNet-169",
    "hybrid": "Hybrid",
    "mlp": "MLP",
    "multi_input": "Multi-input",
    "fedavg": "FedAvg",
    "fedavgm": "FedAvgM",
    "fedprox": "FedProx",
    "fednova": "FedNova",
    "fedyogi": "FedYogi",
    "fedadam": "FedAdam",
    "fedbn": "FedBN",
    "ridge": "Ridge",
    "scaffold": "SCAFFOLD",
    "iid": "IID",
    "dirichlet": "Dirichlet",
}
# Listed first, and so what the other levels are compared with.
_USUAL = ("resnet18", "resnet50", "fedavg", "federated", "iid", "none")


def find(configurations: Sequence[Settings]) -> tuple[list[str], dict[str, str]]:
    """The factors, and each setting that a factor's value decides, with that factor.

    A main axis that another factor decides is in both, so that it keeps its column.
    """
    every = dict.fromkeys([*TITLES, *(key for settings in configurations for key in settings)])
    # Causes come first: in conf/, the backbone's settings decide defaults such as the batch size.
    causes = TITLES.keys() - {"batch_size"}
    keys = sorted(every, key=lambda key: not (key in causes or key.startswith("backbone.")))
    columns = {key: [settings.get(key, ABSENT) for settings in configurations] for key in keys}
    factors: list[str] = []
    linked: dict[str, str] = {}
    for key, values in columns.items():
        if len(set(values)) < 2:
            continue
        leaders = [factor for factor in factors if _decides(columns[factor], values)]
        if leaders:
            # agg.mu belongs to agg.name, even where another factor happens to decide it too.
            own = f"{key.partition('.')[0]}.name"
            linked[key] = own if own in leaders else leaders[0]
        if not leaders or key in TITLES:
            factors.append(key)
    return factors, linked


def title(key: str) -> str:
    return TITLES.get(key, key)


def noun(key: str) -> str:
    """The setting's name within a sentence."""
    if key == "clients":
        return "the number of clients"
    if key == "privacy.epsilon":
        return "epsilon"
    return f"the {TITLES[key].lower()}" if key in TITLES else key


def shown(key: str, value: Hashable) -> str | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    return _NAMES.get(value, value) if key.endswith(".name") else value


def phrase(key: str, value: Hashable) -> str:
    """A value in words that stand without a column title."""
    text = shown(key, value)
    if key == "privacy.epsilon" and value is None:
        return "no privacy"
    return (
        _PHRASES.get(key, "{}").format(text)
        if key in TITLES or key == "inputs"
        else f"{key}={text}"
    )


def clause(settings: Settings, keys: Sequence[str]) -> str:
    """These settings in words that can follow "with"."""
    present = (key for key in keys if key in settings)
    return " + ".join(_CLAUSES.get(key, "{}").format(phrase(key, settings[key])) for key in present)


def order(value: Hashable) -> tuple:
    return value not in _USUAL, natural(str(value))


def _decides(leader: list[Hashable], values: list[Hashable]) -> bool:
    return len(set(zip(leader, values, strict=True))) == len(set(leader))
