"""`fedad export`: a self-contained copy of a run."""

import fedad
from fedad.cli import add_allow, command_parser

_ABOUT = """\
Copy a finished run, with the frozen layers that its own folder only refers to. The copy predicts
and starts other runs on any machine, without a download.

example:
  fedad export runs/NAME shared_model"""


def main(argv: list[str]) -> int:
    parser = command_parser("export", _ABOUT)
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
