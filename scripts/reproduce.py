"""What the papers' scripts share: their command line, the sweep and the report."""

import argparse
import csv
import os
import sys
from collections.abc import Callable
from pathlib import Path

from fedad import cli
from fedad.errors import FedadError, RunError
from fedad.files import user_path
from fedad.results.report import Section, Study, report

Settings = dict[str, str]


def published(name: str) -> list[dict[str, str]]:
    """A paper's figures, each with the table or section that gives it."""
    path = Path(__file__).with_name("published") / f"{name}.csv"
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def main(
    description: str | None,
    defaults: Callable[[Settings], Settings],
    section: Callable[[Study], Section],
) -> int:
    """`defaults` gives the paper's sweep, in the light of what the user typed, which wins."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [DATA] [key=value ...] [--tabulate] [--output OUT]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="DATA, key=value",
        help="the data set's folder or a table of images, then any settings of `fedad train`",
    )
    parser.add_argument(
        "--tabulate", action="store_true", help="train nothing: report on the runs in output_dir"
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="default: OUTPUT_DIR/report")
    parser.add_argument("--config-dir", metavar="DIR", help="passed to `fedad train`")
    arguments = parser.parse_intermixed_args()

    # Path.exists raises on a setting that is too long to be a file's name.
    paths = [word for word in arguments.words if "=" not in word or os.path.exists(word)]  # noqa: PTH110
    typed = dict(word.split("=", 1) for word in arguments.words if word not in paths)
    if len(paths) > 1:
        parser.error(f"{paths[1]} is not a key=value setting")
    if paths and arguments.tabulate and "output_dir" not in typed and _holds_runs(paths[0]):
        parser.error(f"to tabulate that folder's runs, write output_dir={paths[0]}")
    if paths:
        data = user_path(paths[0])
        if not data.exists():
            parser.error(f"{data} does not exist")
        source = (
            {"data.root": str(data)}
            if data.is_dir()
            else {"data": "table", "data.table": str(data)}
        )
        typed = source | typed
    elif not arguments.tabulate and not typed.keys() & {"data", "data.root"}:
        parser.error("name the data set's folder, or try the script on data=demo")
    settings = defaults(typed) | typed

    status = 0
    if not arguments.tabulate:
        flags = ["--config-dir", arguments.config_dir] if arguments.config_dir else []
        status = cli.main(["train", "-m", *flags, *map("=".join, settings.items())])
        # After a failed job the other runs still deserve their tables.
        if status not in (0, RunError.exit_status):
            return status
    try:
        print(report(settings["output_dir"], arguments.output, section).summary)
    except FedadError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    return status


def _holds_runs(folder: str) -> bool:
    return any(Path(folder).glob("*/result.json"))
