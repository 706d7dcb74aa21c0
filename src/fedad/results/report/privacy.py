"""What a study's private runs guarantee, and what that costs in accuracy."""

import math
from collections.abc import Hashable

from fedad.results import privacy as words
from fedad.results.report import factors
from fedad.results.report.configuration import Configuration
from fedad.results.report.figure import COLOURS, Canvas, Figure, error_bars
from fedad.results.report.references import cite
from fedad.results.report.study import Study
from fedad.results.report.table import Estimate
from fedad.results.wording import series

EPSILON = "privacy.epsilon"


def finding(study: Study) -> str:
    spent = [own for run in study.runs if (own := run.run.result.get("privacy"))]
    if not spent:
        return ""
    epsilons, deltas = ({own[key] for own in spent} for key in ("epsilon", "delta"))
    text = (
        "Differential privacy covers each person, with all their scans, at epsilon "
        f"{series([f'{value:.3g}' for value in sorted(epsilons)], 'or')} and delta "
        f"{series([f'{value:g}' for value in sorted(deltas)], 'or')} a run."
    )
    if len(spent) < len(study.runs):
        return f"{text} The runs without privacy.epsilon have no guarantee."
    if len(spent) > 1:
        epsilon, delta = (math.fsum(own[key] for own in spent) for key in ("epsilon", "delta"))
        text += f" All {len(spent)} runs together cost up to {epsilon:.3g} and {delta:.3g}."
    return text


def paragraphs(study: Study) -> list[str]:
    private = [run for run in study.runs if "privacy" in run.run.result]
    if not private:
        return []
    limits = {words.DEPLOYED if run.facts.deployed else words.SIMULATED for run in private}
    return [f"{finding(study)} {words.ADDING_UP}", " ".join([words.PUBLIC, *sorted(limits)])]


def methods(one: Configuration) -> dict[str, str]:
    """Sentences by topic. They replace the methods text's own on the same topics."""
    s = one.settings
    if s.get(EPSILON) is None:
        return {}
    found = {
        "privacy": f"each client added Gaussian noise to all that it sent, for differential "
        f"privacy of each person at epsilon {s[EPSILON]:g} and delta {s['privacy.delta']:g} a "
        f"run, by the PRV accountant{cite('prv')} of Opacus"
    }
    if s["agg.name"] == "ridge":
        return found | {"rate": "the ridge penalty and the calibration followed from the noise"}
    rate = s["privacy.sample_rate"]
    who = "all of a client's people" if rate == 1 else f"a Poisson sample at rate {rate:g}"
    found["batches"] = (
        f"each step used {who}, with each person's mean gradient clipped at "
        f"{s['privacy.clip']:g}{cite('dpsgd')}"
    )
    if s["setting"] == "federated" and s["weighting"] == "size":
        found["weighting"] = "clients were weighted by noisy counts of their training people"
    return found if s["patience"] else found | {"select": "the last round's model was tested"}


def trade_off(study: Study) -> Figure | None:
    """Scores against epsilon, with a line for each choice of the other factors."""
    if not any(one.settings.get(EPSILON) for one in study.configurations):
        return None
    others = [key for key in study.factors if EPSILON not in (key, study.linked.get(key))]
    lines: dict[tuple[Hashable, ...], list[Configuration]] = {}
    for one in study.configurations:
        lines.setdefault(tuple(one.settings.get(key) for key in others), []).append(one)
    shown = list(lines.values())[: len(COLOURS)]
    names = study.scorer.brief[:3]
    ticks = sorted({_epsilon(one) for one in study.configurations} - {math.inf})
    canvas = Canvas(study, len(names), 2.1)
    for axes, name in zip(canvas.axes, names, strict=True):
        for members, colour in zip(shown, COLOURS, strict=False):
            private = sorted((one for one in members if _epsilon(one) < math.inf), key=_epsilon)
            x = [math.log(_epsilon(one)) for one in private]
            axes.plot(x, [one.main.scores[name] for one in private], color=colour)
            if private:
                scores = [Estimate.of(one.main, name) for one in private]
                error_bars(axes, x, scores, colour, upright=True)
            for plain in (one for one in members if one not in private):
                axes.axhline(plain.main.scores[name], color=colour, linestyle="--", linewidth=0.8)
        axes.set_xticks([math.log(tick) for tick in ticks], [f"{tick:g}" for tick in ticks])
        axes.set(xlabel="Epsilon", ylabel=study.scorer.title(name))
    if len(shown) > 1:
        labels = [factors.clause(members[0].settings, others) for members in shown]
        canvas.legend([canvas.marked(*pair) for pair in zip(labels, shown, strict=True)])
    caption = (
        "Test scores against each run's epsilon, with 95 % intervals where they are known. A "
        "dashed line is the score without privacy."
    )
    return canvas.finish("privacy", caption)


def _epsilon(one: Configuration) -> float:
    return float(str(one.settings.get(EPSILON) or "inf"))
