"""The lines that close a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedad.results.metrics import NAMES, above_chance
from fedad.results.run import Run
from fedad.results.wording import count, estimate, marks, natural, number

_MOST_PLACES = 12
_WARNINGS = {
    "synthetic": "Synthetic data: these figures say nothing about real patients.",
    "not pretrained": "Not pretrained: the image network started from random weights.",
    "deployed": "Deployed: predictions stay at the sites, so there is no interval or pooled AUC.",
    "audit": "An audit's control run: these figures are not a result.",
}


def describe(run: Run) -> str:
    result = run.result
    if run.status != "finished":
        state = ": ".join(filter(None, [run.status, result.get("error")]))
        return f"Not finished ({state})\nRun folder: {run.path}"
    overall = [
        (
            f"F1 ({result['classes'][1]})" if name == "f1_positive" else title,
            estimate(result["test"][name], result["intervals"][name]),
            number(result["baseline"][name]),
        )
        for name, title in NAMES.items()
        if name in result["test"]
    ]
    interval = " [95 % interval]" if any(result["intervals"].values()) else ""
    header = ("", f"Test{interval}", f"Always {result['majority']}")
    blocks = [[_heading(result), *_aligned([header, *overall])], _places(result)]
    blocks.append([*_warnings(result), f"Run folder: {run.path}"])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _heading(result: Mapping[str, Any]) -> str:
    tested = count(result["scans"], "scan")
    if result["people"]:
        tested += f" of {count(result['people'], 'person', 'people')}"
    if result.get("best_round") is None:
        return f"Tested on {tested}, each with the best model of their own client"
    return (
        f"Tested on {tested}, with the model of round {result['best_round']} of {result['rounds']}"
    )


def _places(result: Mapping[str, Any]) -> list[str]:
    kind = "Client" if len(result.get("clients", ())) > 1 else "Site"
    places = result.get(f"{kind.lower()}s", {})
    if len(places) < 2:
        return []
    if len(places) > _MOST_PLACES:
        return [f"The scores of all {len(places)} {kind.lower()}s are in result.json."]
    shown = ("accuracy", "balanced_accuracy", "auc")
    rows = [(kind, "Scans", *(NAMES[name] for name in shown))]
    for name in sorted(places, key=natural):
        place = places[name]
        cells = (estimate(place["test"][metric], place["intervals"][metric]) for metric in shown)
        rows.append((name, str(place["scans"]), *cells))
    return _aligned(rows)


def _warnings(result: Mapping[str, Any]) -> list[str]:
    lines = [_WARNINGS[mark] for mark in marks(result)]
    interval = result["intervals"]["balanced_accuracy"]
    if interval and not above_chance(interval, len(result["classes"])):
        lines.insert(0, "Balanced accuracy is not clearly above chance.")
    return lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
