"""`fedad audit`: how far a result, a split point or a model can be trusted."""

import argparse
from functools import partial

import fedad
from fedad.audit import DECODER_STEPS
from fedad.cli import add_allow

_LEAKAGE = """\
Train one configuration four times: split by person and by image, with true labels and with labels
shuffled between people. Takes the settings of `fedad train`. The runs never count as results.

example:
  fedad audit leakage experiment=quick"""

_PRIVACY = """\
At each cut of a finished run's model, measure the distance correlation between images and
activations, and how well a decoder trained on other people restores held-out images. Needs the
run's data. The only settings are data.root and data.table, if the data has moved, cache_dir and
device.

example:
  fedad audit privacy runs/demo-resnet18-fedavg-c3-b16-s0-0123456789"""

_MEMBERSHIP = """\
Try to tell a finished run's training people from its other people, by the model's loss on their
scans. Reports the true-positive rate at low false-positive rates. Needs the run's data. The only
settings are data.root and data.table, if the data has moved, cache_dir and device.

example:
  fedad audit membership runs/demo-resnet18-fedavg-c3-b16-s0-0123456789"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fedad audit", allow_abbrev=False)
    audits = parser.add_subparsers(dest="audit", required=True)
    add = partial(
        audits.add_parser, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add(
        "leakage",
        help="what a split by image would have scored",
        usage="%(prog)s [key=value ...]",
        description=_LEAKAGE,
    )
    privacy = add(
        "privacy",
        help="what a server could learn at each cut",
        usage="%(prog)s RUN [key=value ...] [options]",
        description=_PRIVACY,
    )
    membership = add(
        "membership",
        help="how well a model's training people can be recognised",
        usage="%(prog)s RUN [key=value ...] [options]",
        description=_MEMBERSHIP,
    )
    privacy.add_argument(
        "--steps",
        type=int,
        default=DECODER_STEPS,
        metavar="N",
        help="of each decoder's training (default: %(default)s)",
    )
    for name, one in (("privacy", privacy), ("membership", membership)):
        one.add_argument("run", metavar="RUN", help="a run's folder")
        one.add_argument("--client", metavar="NAME", help="whose model, if each has its own")
        one.add_argument("--output", metavar="DIR", help=f"where to write (default: RUN/{name})")
        add_allow(one)
    options, overrides = parser.parse_known_args(argv)
    if options.audit == "leakage":
        fedad.audit_leakage(*overrides)
        return 0
    shared = {"client": options.client, "output": options.output, "allow": options.allow}
    if options.audit == "privacy":
        fedad.audit_privacy(options.run, *overrides, steps=options.steps, **shared)
    else:
        fedad.audit_membership(options.run, *overrides, **shared)
    return 0
