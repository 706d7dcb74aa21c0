import json
from pathlib import Path
from pkgutil import resolve_name

import pytest


@pytest.fixture
def benchmark(monkeypatch):
    """The command, with its contenders in this process: five more imports of torch are slow."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.setattr("benchmarks.machine._SIDES", {"cpu": 64})
    monkeypatch.setattr("benchmarks.machine._SECONDS", 0)
    monkeypatch.setattr(
        "benchmarks.processes.call",
        lambda function, returns, **arguments: resolve_name(function)(**arguments),
    )
    return resolve_name("benchmarks.__main__:main")


def test_fedad_and_the_loops_do_the_same_work(benchmark, tmp_path):
    small = ["image_size=32", "--clients", "2", "--scale", "0.25"]
    benchmark(["multi_input_2d", *small, "--output", str(tmp_path)])

    case = json.loads((tmp_path / "benchmark.json").read_text())["multi_input_2d"]
    assert case["work"] == {"samples": 16, "steps": 2, "evaluated": 2, "parameters": 11_175_408}
    assert list(case["contenders"]) == ["fedad", "ordinary", "tuned"]
    parts = case["contenders"]["fedad"]["parts"]
    assert set(parts) == {"splitting", "aggregation", "augmentation", "checkpoints"}
    assert "| ordinary " in (tmp_path / "benchmark.md").read_text()


def test_unequal_work_stops_the_benchmark(benchmark):
    with pytest.raises(SystemExit, match="different work"):
        benchmark(["mlp_6", "oversample=false", "--rounds", "1", "--peers", "ordinary"])
