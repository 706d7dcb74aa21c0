"""The chapters on what is not a tested run: searches, and the folders of `fedad evaluate`."""

from collections.abc import Sequence

from fedad.results.report.runs import UnreadableError, reading
from fedad.results.report.search import searches
from fedad.results.report.sections import Chapter, Section
from fedad.results.report.study import Omitted
from fedad.results.report.table import Estimate, ReportTable, Row
from fedad.results.run import Run
from fedad.results.scorers import Scorer, scorer_for
from fedad.results.wording import CAVEATS, caveats, count


def collect(
    runs: Sequence[Run], select: str | None
) -> tuple[list[Chapter], list[Run], list[Omitted]]:
    """The chapters, the runs that remain for the studies, and the folders that are damaged."""
    searched, remaining, omitted = [], [], []
    evaluations: dict[type[Scorer], list[tuple[Run, list[Row]]]] = {}
    for run in runs:
        try:
            with reading("result.json"):
                finished = run.status == "finished"
                if finished and "evaluation" in run.result:
                    rows = _evaluation_rows(run)
                    evaluations.setdefault(type(scorer_for(run.result)), []).append((run, rows))
                    continue
            if finished and run.result.get("search"):
                searches([run])  # raises if it is damaged
                searched.append(run)
            if not finished or run.tested:
                remaining.append(run)
        except UnreadableError as error:
            omitted.append(Omitted(run, "unreadable", str(error)))
    chapters = [
        *_numbered("evaluation", [_evaluations(found) for found in evaluations.values()]),
        *_numbered("search", _searches(searched, select)),
    ]
    return chapters, remaining, omitted


def _numbered(prefix: str, chapters: list[Chapter]) -> list[Chapter]:
    for number, made in enumerate(chapters, start=1):
        made.prefix = f"{prefix}{number if len(chapters) > 1 else ''}-"
    return chapters


def _searches(runs: Sequence[Run], select: str | None) -> list[Chapter]:
    chapters = []
    for search in searches(runs, select):
        tried = count(len(search.ranked), "configuration")
        tested = sum(any(run.tested for run in one.runs) for one in search.ranked)
        state = {
            0: "Nothing has been tested. `fedad test` on this folder tests the first.",
            1: "One configuration has been tested.",
        }.get(
            tested, f"{tested} have been tested. Choosing among them by test score would be a leak."
        )
        methods = (
            f"We compared {tried} by {search.measure} without scoring the test people, and then "
            f"tested {tested or 'none'}."
        )
        chapters.append(
            Chapter(
                name=search.source,
                scope=f"{tried}, ranked by {search.measure}.",
                caveats=[CAVEATS[caveat] for caveat in search.caveats],
                findings=list(filter(None, [search.finding, search.overlap, state])),
                methods=[methods],
                sections=[Section("Ranking", [search.table()]), Section("Methods", [methods])],
                kind="Search",
            )
        )
    return chapters


def _evaluation_rows(run: Run) -> list[Row]:
    """All its people, and then each site's, if there are several."""
    result, scorer = run.result, scorer_for(run.result)
    about, sites = result["evaluation"], result.get("sites", {})
    models = about["runs"][0] if len(about["runs"]) == 1 else f"ensemble of {len(about['runs'])}"
    shown = [n for n in dict.fromkeys([*scorer.main, *scorer.subgroup]) if n in result["test"]]
    rows: list[Row] = []
    for site, part in [("", result), *(sites.items() if len(sites) > 1 else ())]:
        scores = {name: part["test"].get(name) for name in shown}
        rows.append(
            {"Evaluation": run.path.resolve().name, "Site": site, "People": part["people"]}
            | {
                scorer.title(name): Estimate(value, part["intervals"].get(name))
                for name, value in scores.items()
                if value is not None
            }
        )
    model = " of ".join(filter(None, [about["client"], models]))
    rows[0] |= {"Left out": about["left_out"], "Model": model, "Data": about["source"]}
    rows[0]["Notes"] = ", ".join(caveats(result))
    return rows


def _evaluations(found: Sequence[tuple[Run, list[Row]]]) -> Chapter:
    findings = []
    for run, (row, *_) in found:
        scorer = scorer_for(run.result)
        name = scorer.tested[0]
        findings.append(
            f"{row['Evaluation']}: {scorer.noun(name)} {row.get(scorer.title(name), 'undefined')} "
            f"on {count(run.result['people'] or 0, 'person', 'people')} of {row['Data']}."
        )
        notes = (note.public for note in run.notes if note.important)
        findings += [f"{row['Evaluation']}: {note}" for note in notes]
    methods = (
        "Stored models were applied without refitting, with their own preprocessing. No person "
        "was scored by a model known to have met them in training or validation. Intervals are "
        "95 % intervals from a Bayesian bootstrap over people."
    )
    caption = "Stored models on other data. Left out: people who trained or validated the model."
    table = ReportTable("scores", caption, [row for _, rows in found for row in rows])
    present = {caveat for run, _ in found for caveat in caveats(run.result)}
    return Chapter(
        name="stored models",
        scope=f"{count(len(found), 'evaluation')}, never pooled with each other or with runs.",
        caveats=[text for caveat, text in CAVEATS.items() if caveat in present],
        findings=findings,
        methods=[methods],
        sections=[Section("Scores", [table]), Section("Methods", [methods])],
        kind="Evaluation",
    )
