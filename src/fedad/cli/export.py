"""`fedad export`: a self-contained copy of a run."""

import argparse

import fedad
from fedad.cli import add_allow

_ABOUT = """\
Copy a finished run, with the frozen layers that its own folder only refers to. The copy predicts
and starts other runs on any machine, without a download.

example:
  fedad export runs/NAME shared_model"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fedad export",
        description=_ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("output", metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--with-people",
        action="store_true",
        help="also copy the tables that hold people's IDs, labels and predictions",
    )
    add_allow(parser)
    fedad.export(**vars(parser.parse_args(argv)))
    return 0
