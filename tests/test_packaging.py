import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from fedad.results.run import Run

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the installed wheels of fedad and of the example package."""
    wheels, site = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    # `build` makes fedad's wheel from the sdist, so this covers both.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", wheels]
    for project in ([ROOT], ["--wheel", ROOT / "examples"]):
        subprocess.run([*build, *project], check=True, capture_output=True)
    for file in wheels.glob("*.whl"):
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(site)
    return site


def test_the_wheel_trains_from_another_folder(site, tmp_path):
    packed = {str(path.relative_to(site)) for path in site.rglob("*")}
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


@pytest.mark.deploy
def test_the_example_package_runs_in_simulation_and_across_sites(site, tmp_path):
    pytest.importorskip("nvflare")
    random = np.random.default_rng(0)
    for number in range(66):
        image = tmp_path / "scans" / "ab"[number // 2 % 2] / f"{number}.png"
        image.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (32, 32), np.uint8)).save(image)
        about = {"patient": f"p{number}", "diagnosis": "xy"[number % 2], "quality": number}
        image.with_suffix(".json").write_text(json.dumps(about))
    settings = [
        *("data._target_=my_lab.source.sidecars", "data.root=scans", "data.min_quality=6"),
        *("backbone._target_=my_lab.network.small_cnn", "backbone.width=4"),
        *("agg._target_=my_lab.aggregator.ClippedUpdates", "agg.radius=0.001"),
        *("loss._target_=my_lab.loss.focal", "loss.gamma=1"),
        *("partition=site", "image_size=32", "rounds=2", "precision=fp32", "device=cpu"),
    ]
    # A network with nothing but loopback, where the system lets us make one.
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*private, "true"]):
        private = []
    models = []
    for command in (["train"], ["deploy", "trial"]):
        done = subprocess.run(
            [
                *private,
                sys.executable,
                "-m",
                "fedad",
                *command,
                *settings,
                f"output_dir={command[0]}",
            ],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        [found] = Run.find(tmp_path / command[0])
        assert found.result["data"]["people"] == 60
        assert found.history["train_loss"][0] < 0.55  # cross-entropy would be about 0.69
        models.append(load_file(found.path / "model.safetensors"))
    assert found.result["masked"]
    torch.testing.assert_close(*models, rtol=0, atol=1e-5)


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
