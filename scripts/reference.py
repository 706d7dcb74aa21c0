"""Write docs/settings.md and docs/api.md from the code: `python scripts/reference.py`.

A setting's meaning is the comment beside it in conf/, and its valid values come from the schema.
The API's text is its docstrings and the comments beside its fields.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, get_type_hints

from omegaconf import OmegaConf

import fedad
from fedad import errors
from fedad.audit.findings import Findings
from fedad.config import keys
from fedad.config.compose import CONF, Composer
from fedad.config.meanings import Setting, documented
from fedad.data.prepare import Prepared
from fedad.results.report import Report
from fedad.training import aggregators

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = "<!-- Written by scripts/reference.py. Edit the code, and run that again. -->"
GROUPS = ("experiment", "data", "preprocess", "backbone", "agg", "loss", "partition")
AGGREGATORS = {name.lower(): value for name, value in vars(aggregators).items()}
RETURNED = (Prepared, Report, Findings)
ERRORS = (errors.FedadError, errors.ConfigError, errors.DataError, errors.RunError)

SETTINGS_INTRO = """\
Give settings as `key=value`. A backbone, a data source, a method, `privacy.epsilon` and an
experiment may each bring other defaults, in that order, and what you type wins over all of them.
`fedad train --show ...` prints the result. [Sweeps](sweeps.md#writing-values) shows how to write
lists and paths."""


def settings_page() -> str:
    parts = ["# Settings", GENERATED, SETTINGS_INTRO]
    for heading, settings in groupby(documented("config"), lambda setting: setting.heading):
        parts += [f"## {heading}", _settings_table(("config", setting) for setting in settings)]
    for group in GROUPS:
        parts += [f"## `{group}`", *_group(group)]
    return "\n\n".join(parts) + "\n"


def _group(group: str) -> Iterator[str]:
    """A group's choices, the settings that they share, and those that each adds."""
    options = [name for name in Composer().options(group) if name != "base"]
    if options:
        rows = [(f"`{group}={name}`", _description(f"{group}/{name}")) for name in options]
        yield _table(("Choice", "Meaning"), rows)
    bases = [f"{group}/{file.stem}" for file in (CONF / group).glob("*base.yaml")]
    rows = [(file, setting) for file in bases for setting in documented(file)]
    shared = {setting.key for _, setting in rows}
    for file in (f"{group}/{name}" for name in options):
        own = (setting for setting in documented(file) if setting.key.startswith(f"{group}."))
        rows += [(file, setting) for setting in own if setting.key not in shared]
    if rows:
        yield _settings_table(rows)


def _description(file: str) -> str:
    """The comment that a file opens with."""
    lines = (CONF / f"{file}.yaml").read_text(encoding="utf-8").splitlines()
    end = next(row for row, line in enumerate(lines) if not line.startswith("#"))
    return " ".join(line[2:] for line in lines[:end] if "@package" not in line)


def _settings_table(settings: Iterable[tuple[str, Setting]]) -> str:
    rows = []
    for file, setting in settings:
        key, (group, _, option) = setting.key, file.rpartition("/")
        only = f" (`{option}`)" if group and not option.endswith("base") else ""
        annotation = None
        if group == "agg":
            hints = get_type_hints(AGGREGATORS[option], include_extras=True)
            annotation = hints[key.removeprefix("agg.")]
        values = keys.describe(annotation) if annotation else keys.valid_values(key)
        rows.append((f"`{key}`{only}", f"`{_default(file, key)}`", setting.meaning, values))
    return _table(("Setting", "Default", "Meaning", "Values"), rows)


def _default(file: str, key: str) -> str:
    if key == "cache_dir":  # its default reads the environment
        return "null"
    if key.partition(".")[0] not in _load(file):  # the file leaves out its group's name
        key = key.partition(".")[2]
    value = OmegaConf.select(_load(file), key)
    return keys.show(OmegaConf.to_object(value) if OmegaConf.is_config(value) else value)


@cache
def _load(file: str) -> Any:
    return OmegaConf.load(CONF / f"{file}.yaml")


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(c.replace("|", r"\|").replace("*", r"\*") for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def api_page() -> str:
    public = [getattr(fedad, name) for name in fedad.__all__]
    functions = sorted(filter(inspect.isfunction, public), key=lambda f: f.__code__.co_firstlineno)
    parts = ["# Python API", GENERATED, inspect.getdoc(fedad).partition("\n\n")[2], "## Functions"]
    for function in functions:
        signature = f"```\nfedad.{_signature(function)}\n```"
        parts += [f"### `{function.__name__}`", signature, inspect.getdoc(function)]
    parts.append("## Classes")
    for kind in (*filter(inspect.isclass, public), *RETURNED):
        parts += [f"### `{kind.__name__}`", _docstring(kind), _members(kind)]
    rows = [(f"`{e.__name__}`", str(e.exit_status), inspect.getdoc(e)) for e in ERRORS]
    parts += ["## Errors", _table(("In `fedad.errors`", "Exit status", "Meaning"), rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _docstring(kind: type) -> str | None:
    """Not `inspect.getdoc`, because a dataclass without a docstring makes one up."""
    return ast.get_docstring(ast.parse(inspect.getsource(kind)).body[0])


def _signature(function: Callable[..., Any]) -> str:
    """With the defaults' values, and the return type as the source spells it."""
    parameters = inspect.signature(function).parameters.values()
    plain = inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return f"{function.__name__}{plain} -> {ast.unparse(node.returns)}"


def _members(kind: type) -> str:
    """A class's public fields, properties and methods."""
    source = textwrap.dedent(inspect.getsource(kind))
    rows = []
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            name = f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}"
            rows.append((name, source.splitlines()[node.lineno - 1].partition("  # ")[2]))
        elif isinstance(node, ast.FunctionDef):
            member = getattr(kind, node.name)
            field = f"{node.name}: {ast.unparse(node.returns)}"
            name = _signature(member) if callable(member) else field
            rows.append((name, " ".join((ast.get_docstring(node) or "").split())))
    public = [(name, about) for name, about in rows if not name.startswith("_")]
    return "\n".join(f"- `{name}` — {about}" if about else f"- `{name}`" for name, about in public)


def pages() -> dict[Path, str]:
    return {DOCS / "settings.md": settings_page(), DOCS / "api.md": api_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
