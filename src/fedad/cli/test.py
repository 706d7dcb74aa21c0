"""`fedad test`: test the configuration that a search chose."""

import fedad
from fedad.cli import add_allow, add_runs, command_parser, runs_and_settings

_ABOUT = """\
Score the test people of runs that were trained with search=true, without training again. Of a
folder of runs, it tests the configuration with the best validation score, in all its repeats.

If the data has moved, say where to, as in data.table=FILE.

examples:
  fedad train -m search=true lr=1e-4,1e-3 fold=0,1,2,3,4 output_dir=runs/search
  fedad test runs/search"""


def main(argv: list[str]) -> int:
    parser = command_parser("test", _ABOUT)
    add_runs(parser)
    parser.add_argument(
        "--select", metavar="MEASURE", help="the validation measure (default: the runs' own)"
    )
    add_allow(parser)
    options = parser.parse_intermixed_args(argv)
    runs, settings = runs_and_settings(options)
    fedad.test(runs, *settings, select=options.select, allow=options.allow)
    return 0
