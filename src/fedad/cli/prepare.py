"""`fedad prepare`: read, check and cache a data set, and show what was found."""

import fedad
from fedad.cli import command_parser

_ABOUT = """\
Read, check and cache a data set as `fedad train` would with the same settings. Print people and
scans by class, site and client, and all that was left out. Write the manifest and a contact sheet.
Repeating the command redoes only what changed. The source is never changed.

examples:
  fedad prepare data=adni data.root=~/adni view=coronal
  fedad prepare data=bids data.root=~/study 'data.classes=[CN,AD]'
  fedad prepare data=folder data.root=~/slices
  fedad prepare data=table data.table=scans.csv preprocess.slices=5 --export"""


def main(argv: list[str]) -> int:
    parser = command_parser(
        "prepare", _ABOUT, usage="%(prog)s [key=value ...] [--output DIR] [--export]"
    )
    parser.add_argument(
        "--output", metavar="DIR", help="where to write (default: under output_dir/prepared)"
    )
    parser.add_argument("--export", action="store_true", help="write the slices as image files")
    options, overrides = parser.parse_known_args(argv)
    fedad.prepare(*overrides, output=options.output, export=options.export)
    return 0
