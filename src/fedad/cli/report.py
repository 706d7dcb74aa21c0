"""`fedad report`: tables and figures from stored runs."""

import argparse


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fedad report",
        description="Write one HTML page, CSV, Markdown and LaTeX tables, and PDF and PNG figures "
        "for the runs under a folder. Nothing is trained.",
    )
    parser.add_argument("folder", metavar="DIR", help="a run, or a folder with runs at any depth")
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="where to write (default: DIR/report)"
    )
    parser.add_argument(
        "--by",
        metavar="COLUMNS",
        action="append",
        default=[],
        help="score the subgroups of these columns of the data, as in --by sex,age",
    )
    parser.add_argument(
        "--select",
        metavar="MEASURE",
        help="the validation measure that ranks configurations, such as loss, auc or "
        "balanced_accuracy (default: the runs' own select)",
    )
    arguments = parser.parse_args(argv)

    from fedad.console import say
    from fedad.results.report import report

    by = ",".join(arguments.by)
    say(report(arguments.folder, arguments.output, by=by, select=arguments.select).summary)
    return 0
