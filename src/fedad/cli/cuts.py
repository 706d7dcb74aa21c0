"""`fedad cuts`: what each split point costs the client."""

import fedad
from fedad.audit.speeds import Speeds
from fedad.cli import command_parser

_ABOUT = """\
For unsplit training and for each cut: the client's FLOPs, parameters and peak memory, the bytes of
a round and its estimated time. Takes the settings of `fedad train`, and needs no pretrained
weights. Prints a table, and writes it as CSV beside a figure.

examples:
  fedad cuts backbone=resnet50 image_size=224 clients=7
  fedad cuts data=table data.table=scans.csv quantize=true --bandwidth 20"""

_SPEEDS = {
    "bandwidth": ("MBIT_S", "of each client's link"),
    "latency": ("MS", "there and back"),
    "client_speed": ("GFLOP_S", "that a client sustains in training"),
    "server_speed": ("GFLOP_S", "that the server sustains"),
}


def main(argv: list[str]) -> int:
    parser = command_parser("cuts", _ABOUT, usage="%(prog)s [key=value ...] [options]")
    for name, (unit, meaning) in _SPEEDS.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=float,
            default=getattr(Speeds, name),
            metavar=unit,
            help=f"{meaning} (default: %(default)s)",
        )
    parser.add_argument("--output", metavar="DIR", help="where to write (default: in output_dir)")
    options, overrides = parser.parse_known_args(argv)
    fedad.cuts(*overrides, **vars(options))
    return 0
