"""The `fedad` command. Each subcommand is a module with `main(argv) -> int`, imported on use."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from fedad.errors import ConfigError, FedadError

COMMANDS = {
    "train": ("[key=value ...] [-m]", "one run, or with -m a sweep"),
    "prepare": ("[key=value ...]", "read, check and cache a data set; show what was found"),
    "test": ("DIR|RUN", "test the configuration that a search chose"),
    "evaluate": ("RUN [key=value ...]", "score a stored model on other labelled data"),
    "report": ("DIR", "tables and figures from the runs under DIR"),
    "predict": ("RUN FILE ...", "class probabilities for new scans"),
    "export": ("RUN DIR", "a copy of a run that needs no other file"),
    "cuts": ("[key=value ...]", "what each split point costs the client"),
    "audit": ("leakage|privacy|membership ...", "how far a result, a cut or a model is safe"),
    "deploy": ("...", "the same experiment on separate sites"),
}

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a run failed, 2 bad settings or data."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a redirected stream an encoding that cannot hold every name.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = _dispatch(words)
        sys.stdout.flush()
    except FedadError as error:
        print(f"fedad: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        resumes = words[:1] == ["train"] or words[:2] == ["audit", "leakage"]
        hint = " Repeat the command to resume from the last finished round." if resumes else ""
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # As in `fedad ... | head`. Python flushes once more on exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except OSError as error:
        print(f"fedad: {error}", file=sys.stderr)
        return ConfigError.exit_status if error.filename else FedadError.exit_status
    return status


def command_parser(name: str, about: str, usage: str | None = None) -> argparse.ArgumentParser:
    """The parser of `fedad NAME`, whose help shows `about` with its line breaks."""
    return argparse.ArgumentParser(
        prog=f"fedad {name}",
        usage=usage,
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_allow(parser: argparse.ArgumentParser) -> None:
    """The option by which whoever opens a run agrees to import the code that it names."""
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module if the run names it, as for backbone=custom; may be repeated",
    )


def add_runs(parser: argparse.ArgumentParser) -> None:
    """Folders of runs, followed by settings. `runs_and_settings` tells them apart."""
    parser.add_argument(
        "words", metavar="RUN", nargs="+", help="runs or folders of runs, then key=value settings"
    )
    parser.add_argument("--config-dir", metavar="DIR", help="also read your own files in DIR")


def runs_and_settings(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    runs = [word for word in options.words if "=" not in word or Path(word).is_dir()]
    settings = [word for word in options.words if word not in runs]
    return runs, [
        *settings,
        *([f"--config-dir={options.config_dir}"] if options.config_dir else []),
    ]


def _dispatch(words: list[str]) -> int:
    command, *rest = words or ["--help"]
    if command == "help" and rest:
        return _dispatch([rest[0], "--help"])
    if command in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if command in ("-V", "--version"):
        print("fedad", import_module("fedad").__version__)
        return 0
    if command not in COMMANDS:
        raise ConfigError(_unknown(words))
    return import_module(f"fedad.cli.{command}").main(rest)


def _usage() -> str:
    commands = [f"  fedad {name:9}{takes:22}{does}" for name, (takes, does) in COMMANDS.items()]
    return "\n".join(
        [
            "Federated and split learning on medical images.\n",
            *commands,
            "\nStart with `fedad train experiment=quick`, which needs no data.",
            "`fedad COMMAND --help` explains a command; `fedad --version` prints the version.",
        ]
    )


def _unknown(words: list[str]) -> str:
    if "=" in words[0] or words[0] in ("-m", "--multirun"):
        near = [" ".join(["train", *(word for word in words if word != "train")])]
    else:
        near = get_close_matches(words[0].lower(), COMMANDS, n=1)
    hint = f" Did you mean `fedad {near[0]}`?" if near else ""
    return f"{words[0]} is not a command.{hint}\nThe commands are {', '.join(COMMANDS)}."
