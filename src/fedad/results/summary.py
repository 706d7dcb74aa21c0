"""The lines that close a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedad.results import privacy, wording
from fedad.results.estimates import LEVEL
from fedad.results.metrics import NAMES, RATES
from fedad.results.run import Run
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.wording import CAVEATS, caveats, count, estimate, natural, number

Result = Mapping[str, Any]
_MOST_ROWS = 12


def describe(run: Run, test: bool = True) -> str:
    """A run's scores beside its baselines, with whatever changes their meaning.

    Without `test`, as in a search, only its validation score is shown.
    """
    result = run.result
    if run.status != "finished":
        state = ": ".join(filter(None, [run.status, result.get("error")]))
        return f"Not finished ({state})\nRun folder: {run.path}"
    scorer = scorer_for(result)
    remarks = [*_decision(result), *(note for note in run.notes if note.important)]
    remarks += [CAVEATS[caveat] for caveat in caveats(result)] + privacy.statement(result)
    remarks.append(f"{'Folder' if 'evaluation' in result else 'Run folder'}: {run.path}")
    if not (test and run.tested):
        select = run.config["select"]
        score = f"Validation {scorer.noun(select)}: {number(run.validation_score(select))}."
        until = "it is submitted without search=true" if result.get("deployed") else "`fedad test`"
        aside = f"The test people are left aside until {until}."
        return "\n".join([f"{score} {'It was tested earlier.' if run.tested else aside}", *remarks])
    skewed = "client" in result.get("within", {}).get("by", "")
    skewed = skewed or run.config.get("partition", {}).get("name") != "iid"
    blocks = [
        [_heading(result), *_overall(scorer, result, skewed)],
        _breakdown("Class", result.get("per_class", {}), {name: NAMES[name] for name in RATES[:3]}),
        _places(scorer, result),
        [*_verdict(scorer, result), *remarks],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _heading(result: Result) -> str:
    tested = "the sites' test people" if result["scans"] is None else count(result["scans"], "scan")
    if result["people"]:
        tested += f" of {count(result['people'], 'person', 'people')}"
    if about := result.get("evaluation"):
        runs = about["runs"]
        models = f"the model of {runs[0]}" if len(runs) == 1 else f"an ensemble of {len(runs)} runs"
        return f"Tested on {tested} in {about['source']}, with {models}"
    if result.get("best_round") is None:
        return f"Tested on {tested}, each with the best model of their own client"
    return (
        f"Tested on {tested}, with the model of round {result['best_round']} of {result['rounds']}"
    )


def _decision(result: Result) -> list[str]:
    lines = ["Probabilities are recalibrated on the validation people."]
    lines = lines if result.get("recalibration") else []
    if threshold := result.get("threshold"):
        lines.append(f"{result['classes'][1]} is predicted from a probability of {threshold:.3f}.")
    return lines


def _overall(scorer: Scorer, result: Result, skewed: bool) -> list[str]:
    constant = f"Always {result['majority']}" if result.get("majority") else scorer.baseline_title
    baselines: dict[str, Any] = {
        constant: result["baseline"],
        "Site only": result.get("site_baseline"),
    }
    if skewed and result.get("client_baseline") != result.get("site_baseline"):
        baselines["Client only"] = result.get("client_baseline")
    shown = {title: scores for title, scores in baselines.items() if _known(scores)}
    interval = " [95 % interval]" if any(result["intervals"].values()) else ""
    rows = [
        (scorer.title(name), _estimate(result, name), *(number(s[name]) for s in shown.values()))
        for name in scorer.main
    ]
    if result.get("deployed") and (noise := result.get("privacy", {}).get("test_noise")):
        rows = [(*row, number(noise.get(n))) for row, n in zip(rows, scorer.main, strict=True)]
        return _aligned([("", "Test", "Noise (SD)"), *rows])
    return _aligned([("", f"Test{interval}", *shown), *rows])


def _known(scores: Mapping[str, float | None] | None) -> bool:
    return any(value is not None for value in (scores or {}).values())


def _places(scorer: Scorer, result: Result) -> list[str]:
    kind = "Client" if len(result.get("clients", ())) > 1 else "Site"
    places = result.get(f"{kind.lower()}s", {})
    titles = {name: scorer.title(name) for name in scorer.brief}
    return _breakdown(kind, {name: places[name] for name in sorted(places, key=natural)}, titles)


def _breakdown(kind: str, parts: Mapping[str, Result], titles: Mapping[str, str]) -> list[str]:
    if len(parts) < 2:
        return []
    if len(parts) > _MOST_ROWS:
        return [f"Scores by {kind.lower()} are in result.json."]
    sized = ["Scans"] if all("scans" in part for part in parts.values()) else []
    rows = [
        (name, *(str(part["scans"]) for _ in sized), *(_estimate(part, n) for n in titles))
        for name, part in parts.items()
    ]
    return _aligned([(kind, *sized, *titles.values()), *rows])


def _verdict(scorer: Scorer, result: Result) -> list[str]:
    lines = [f"The model {warning}." for warning in scorer.warnings(scorer.stored(result)[0])]
    lines += scorer.remarks(result["test"])
    if within := result.get("within"):
        name = scorer.tested[0]
        judged = (scorer.chance[name], within["by"], within["p"] < LEVEL)
        sentence = wording.verdict(scorer.noun(name), _estimate(within, name), *judged)
        lines.insert(0, sentence)
    return lines


def _estimate(scored: Result, name: str) -> str:
    return estimate(scored["test"].get(name), scored["intervals"].get(name))


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
