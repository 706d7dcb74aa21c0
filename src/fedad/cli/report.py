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
    arguments = parser.parse_args(argv)

    from fedad.console import say
    from fedad.results.report import report

    say(report(arguments.folder, arguments.output).summary)
    return 0
