"""`fedad evaluate`: score a stored model on other labelled data."""

import fedad
from fedad.cli import add_allow, add_runs, command_parser, runs_and_settings

_ABOUT = """\
Score a finished run's model on a labelled source, with the run's own preprocessing, and write
result.json and predictions.csv to output_dir. Several runs of one configuration, such as its
folds, are scored as an ensemble. No model scores a person who trained or validated it.

The settings are those of `fedad train` that start with data, and output_dir, device and
cache_dir. Without data=NAME, the run's own data settings hold wherever you give no other.

examples:
  fedad evaluate runs/NAME data=table data.table=hospital_c.csv output_dir=evaluations/c
  fedad evaluate runs/folds data=oasis data.root=OASIS output_dir=evaluations/oasis"""


def main(argv: list[str]) -> int:
    parser = command_parser("evaluate", _ABOUT)
    add_runs(parser)
    parser.add_argument(
        "--client", metavar="NAME", help="whose model to use, in an isolated or FedBN run"
    )
    add_allow(parser)
    options = parser.parse_intermixed_args(argv)
    runs, settings = runs_and_settings(options)
    fedad.evaluate(runs, *settings, client=options.client, allow=options.allow)
    return 0
