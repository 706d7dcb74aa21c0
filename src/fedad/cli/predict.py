"""`fedad predict`: class probabilities for new scans."""

import sys
from contextlib import redirect_stdout

import fedad
from fedad.cli import add_allow, command_parser

_ABOUT = """\
Apply a finished run's preprocessing and model to new scans, and print a CSV row for each.
People whom the model was trained on are flagged. For research, not diagnosis.

examples:
  fedad predict runs/NAME scan.nii.gz dicom_series/ > predictions.csv
  fedad predict runs/NAME scans/ -o predictions.csv --gradcam overlays
  fedad predict runs/NAME people.xlsx --root scans --client A"""


def main(argv: list[str]) -> int:
    parser = command_parser("predict", _ABOUT)
    add = parser.add_argument
    add("run", metavar="RUN", help="the run's folder")
    add("files", metavar="FILE", nargs="+", help="images and folders, or one table")
    add("-o", "--output", metavar="CSV", help="write here instead of printing")
    add("--root", metavar="DIR", help="where a table's images are (default: beside the table)")
    add("--client", metavar="NAME", help="whose model to use, in an isolated or FedBN run")
    add("--gradcam", metavar="DIR", help="save a Grad-CAM overlay for each scan")
    add("--device", help="as in `fedad train`: auto, cpu, cuda or cuda:N")
    add_allow(parser)
    options = vars(parser.parse_intermixed_args(argv))
    with redirect_stdout(sys.stderr):  # only the table goes down a pipe
        table = fedad.predict(options.pop("run"), *options.pop("files"), **options)
    if not options["output"]:
        from fedad.prediction import to_csv

        sys.stdout.write(to_csv(table))
    return 0
