import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_from_another_folder(tmp_path):
    # `build` makes the wheel from the sdist, so this covers both.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = set(wheel.namelist())
    expected = [f"fedad/{path.relative_to(ROOT)}" for path in ROOT.glob("conf/**/*.yaml")]
    for path in ROOT.glob("src/fedad/**/*.*"):
        expected += [] if path.suffix == ".pyc" else [str(path.relative_to(ROOT / "src"))]
    assert set(expected) <= packed

    script = (
        "import fedad, fedad.config.compose as compose;"
        "run = fedad.train('data.people=60', backbone='mlp', rounds=1);"
        "print(compose.CONF, run.status)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(f"{site / 'fedad' / 'conf'} finished\n"), done.stderr


@pytest.fixture
def checkout(tmp_path):
    """`./run` beside a venv whose Python notes each install and does nothing else."""
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(
        '#!/bin/sh\ncase "$*" in *" install "*) echo "$*" >> installs; exit "$PIP_STATUS";; esac\n'
    )
    python.chmod(0o755)
    return tmp_path


def run(checkout, **variables):
    env = {"PATH": os.environ["PATH"], "PIP_STATUS": "0"} | variables
    command = [sys.executable, checkout / "run", "echo", "ran"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def installs(checkout):
    return [line.split()[-1] for line in (checkout / "installs").read_text().splitlines()]


def test_run_installs_only_when_something_changed(checkout):
    assert [run(checkout).stdout for _ in range(2)] == ["ran\n"] * 2
    run(checkout, FEDAD_EXTRAS="ray")
    run(checkout)
    with (checkout / "pyproject.toml").open("a") as project:
        project.write("# changed\n")
    run(checkout)
    assert installs(checkout) == [".[dev]", ".[dev,ray]", ".[dev,ray]"]


def test_run_continues_a_broken_install(checkout):
    failed = run(checkout, PIP_STATUS="1")
    assert (failed.returncode, failed.stdout) == (1, "")
    packages = checkout / ".venv" / "lib" / "python3" / "site-packages"
    for name in ("whole.dist-info", "half.dist-info"):
        (packages / name).mkdir(parents=True)
    (packages / "whole.dist-info" / "INSTALLER").touch()
    assert run(checkout).stdout == "ran\n"
    assert len(installs(checkout)) == 2
    assert [path.name for path in packages.iterdir()] == ["whole.dist-info"]


def test_run_keeps_a_venv_that_only_lacks_pip(checkout):
    python = checkout / ".venv" / "bin" / "python"
    python.write_text(python.read_text().replace("esac", '*"pip --version") exit 1;; esac'))
    (checkout / ".venv" / "mine").touch()
    assert run(checkout).stdout == "ran\n"
    assert (checkout / ".venv" / "mine").exists()


def test_run_refuses_an_unsupported_python(checkout):
    shutil.rmtree(checkout / ".venv")
    project = checkout / "pyproject.toml"
    project.write_text('requires-python = ">=3.90,<3.92"')
    refused = run(checkout)
    assert refused.returncode == 1
    assert "needs Python 3.90 to 3.91" in refused.stderr
    assert not (checkout / ".venv").exists()
