import io
import subprocess
import sys

import pytest

import fedad
from fedad.cli import main
from fedad.errors import RunError

TINY = ["backbone=mlp", "rounds=2", "data.people=60"]

WITHOUT_HEAVY_IMPORTS = """
import sys
from fedad.cli import main
print([main(line.split()) for line in sys.argv[1:]])
print([name for name in ("torch", "pandas", "numpy") if name in sys.modules])
"""


def test_help_and_mistakes_import_nothing_heavy(tmp_path):
    lines = ["--help", "train --help", "trian", "train clints=3", "train -m clients=3,0"]
    command = [sys.executable, "-c", WITHOUT_HEAVY_IMPORTS, *lines]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["[0, 0, 2, 2, 2]", "[]"]
    assert "Did you mean `fedad train`?" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_settings_without_a_command(capsys):
    assert main(["clients=7"]) == 2
    assert "`fedad train clients=7`" in capsys.readouterr().err


def test_help_shows_defaults_and_choices(capsys):
    main(["help", "train"])
    shown = capsys.readouterr().out
    assert "rounds=80" in shown
    assert "fedyogi" in shown


def test_show_prints_the_settings(capsys):
    assert main(["train", "--show", "clients=7"]) == 0
    assert "\nclients: 7\n" in capsys.readouterr().out
    assert main(["train", "--show", "-m", "clients=5,7"]) == 2
    assert "leave out -m" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "Repeat the command"), (RunError("no space"), 1, "no space")],
)
def test_exit_status(monkeypatch, capsys, error, status, message):
    def train(*overrides):
        raise error

    monkeypatch.setattr(fedad, "train", train)
    assert main(["train"]) == status
    assert message in capsys.readouterr().err


def test_command_and_python_make_the_same_run_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *TINY, "clients=2"]) == 0
    run = fedad.train(*TINY, clients=2)
    assert isinstance(run, fedad.Run)
    assert (run.status, run.config["clients"]) == ("finished", 2)
    assert [path.relative_to(tmp_path) for path in tmp_path.glob("*/*")] == [run.path]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize("path", ["~no-such-user", "long" * 100], ids=["home", "long"])
@pytest.mark.parametrize("command", ["report {}", "predict {} a.png", "train --config-dir {}"])
def test_a_path_that_cannot_exist_is_named(command, path, capsys):
    assert main(command.format(path).split()) == 2
    assert path in capsys.readouterr().err


def test_any_name_can_be_printed(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert main(["train", "--show", "output_dir=結果"]) == 0
    assert "結果" in sys.stdout.buffer.getvalue().decode()


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_file_cannot_hold_runs(flags, capsys):
    assert main(["train", *flags, *TINY, f"output_dir={__file__}/runs"]) == 2
    assert "is a file" in capsys.readouterr().err
