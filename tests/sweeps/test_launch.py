from types import SimpleNamespace

import pytest

import fedad
from fedad.errors import RunError
from fedad.sweeps.launch import Status, Worker, _on_workers

TINY = ["backbone=mlp", "rounds=2", "data.people=60"]
LOSS = """
from torch.nn.functional import cross_entropy

def twice(outputs, targets):
    return 2 * cross_entropy(outputs, targets)
"""


def test_joblib_workers_give_the_runs_of_a_plain_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launcher = ["hydra/launcher=joblib", "+hydra.job.env_set.UNUSED=a", "output_dir=my ${runs}, é"]
    (tmp_path / "launched_loss.py").write_text(LOSS)

    class Local(fedad.Aggregator):
        def server_update(self, mean, context):
            return {name: 0.9 * mean[name] for name in context.weights}, {}

    settings = {"seed": [0, 1], "agg": Local(), "loss": {"_target_": "launched_loss.twice"}}
    launched = fedad.sweep(*TINY, *launcher, **settings)
    plain = fedad.sweep(*TINY, **settings)
    for one, other in zip(launched, plain, strict=True):
        assert one.path.name == other.path.name
        assert one.predictions["p_AD"].tolist() == pytest.approx(other.predictions["p_AD"].tolist())
        assert (one.path / "train.log").read_text()
    assert sorted(path.name for path in tmp_path.glob("[!_l]*")) == ["my ${runs}, é", "runs"]


class Pool:
    """Two jobs at a time. As with joblib, a death takes down the whole pool."""

    def __init__(self, worker, deaths):
        self.worker, self.deaths = worker, deaths

    def launch(self, batch, initial_job_idx):
        numbers = [int(overrides[-1].partition("=")[2]) for overrides in batch]
        for pair in (numbers[at : at + 2] for at in range(0, len(numbers), 2)):
            for number in pair:
                self.worker.store(number, Status("started"))
            for number in pair:
                if self.deaths.get(number):
                    self.deaths[number] -= 1
                    raise RuntimeError("killed")
            for number in pair:
                self.worker.store(number, Status("finished"))
        return []


@pytest.fixture
def worker(tmp_path):
    job = SimpleNamespace(name="job")
    return Worker([job] * 5, tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("deaths", "failed"), [({1: 1}, []), ({1: 99}, [1]), ({0: 99, 3: 99, 4: 1}, [0, 3])]
)
def test_only_a_job_that_keeps_dying_fails(worker, deaths, failed):
    _on_workers(Pool(worker, deaths), worker)
    states = [worker.status(number).state for number in range(5)]
    assert states == ["failed" if number in failed else "finished" for number in range(5)]


def test_a_launcher_that_starts_nothing_is_an_error(worker):
    def launch(batch, initial_job_idx):
        raise ConnectionError("no cluster")

    with pytest.raises(RunError, match="no cluster"):
        _on_workers(SimpleNamespace(launch=launch), worker)
