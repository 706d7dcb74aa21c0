"""The commands as a consortium types them, with a process for the server and for each site."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
import torch

from fedad.results.run import Run

pytest.importorskip("nvflare")
psutil = pytest.importorskip("psutil")

from fedad.deploy import cleanup  # noqa: E402

pytestmark = pytest.mark.deploy

PATIENCE = 240  # seconds; only a fault takes this long
SITES = ("north", "south")

# Every Python process of a `Machine` runs this as it starts.
GATE = """\
import os, sys, time

def hold(event, arguments):
    if event == "os.rename":
        # Store every round, however quick, so that any of them can be held.
        if checkpoints := sys.modules.get("fedad.training.checkpoints"):
            checkpoints.SECONDS_BETWEEN_WRITES = 0
        while os.path.exists(os.path.join({gates!r}, os.path.basename(arguments[1]))):
            time.sleep(0.05)

sys.addaudithook(hold)
"""


class Machine:
    """Runs commands in a network with nothing but loopback, where the system lets us make one."""

    def __init__(self, folder):
        self.folder, self.processes, self.enter = folder, [], []
        self.gates = folder / "gates"
        self.gates.mkdir()
        (self.gates / "sitecustomize.py").write_text(GATE.format(gates=str(self.gates)))
        path = os.pathsep.join(filter(None, [str(self.gates), os.environ.get("PYTHONPATH")]))
        own = {"OMP_NUM_THREADS": "1", "TMPDIR": str(folder / "tmp"), "PYTHONPATH": path}
        self.environment = os.environ | own
        if shutil.which("unshare") and shutil.which("nsenter"):
            holder = subprocess.Popen(
                ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self.processes.append(holder)
            if holder.stdout.readline():
                self.enter = [
                    "nsenter",
                    "-t",
                    str(holder.pid),
                    "-U",
                    "-n",
                    "--preserve-credentials",
                ]

    def start(self, *words):
        log = self.folder / f"{len(self.processes)}-{words[0]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.enter, sys.executable, "-u", "-m", "fedad", "deploy", *map(str, words)],
                cwd=self.folder,
                env=self.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        process.text = log.read_text
        self.processes.append(process)
        return process

    @contextmanager
    def holding(self, number):
        """Keep a job from storing this round, and so from printing the next or starting a later.

        However late the test acts, the job is then still there to act on.
        """
        gate = self.gates / f"round-{number:09}.safetensors"
        gate.touch()
        yield
        gate.unlink()

    def listening(self, processes):
        """Sockets can be listed only from inside their network."""
        script = (
            "import psutil, sys; print(*(c.laddr.ip for pid in sys.argv[1:] "
            "for c in psutil.Process(int(pid)).net_connections() if c.status == 'LISTEN'))"
        )
        words = [*self.enter, sys.executable, "-c", script, *(str(p.pid) for p in processes)]
        return set(subprocess.check_output(words, text=True).split())

    def run(self, *words, status=0):
        return self.finish(self.start(*words), status)

    def finish(self, process, status=0):
        assert process.wait(PATIENCE) == status, process.text()
        return process.text()


def until(process, text):
    deadline = time.monotonic() + PATIENCE
    while text not in process.text():
        assert process.poll() is None, process.text()
        assert time.monotonic() < deadline, process.text()
        time.sleep(0.05)


def stop(processes):
    cleanup.kill(psutil.Process(process.pid) for process in processes if process.poll() is None)


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def until_ended(processes):
    """Even a killed process takes a moment."""
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process
                time.sleep(0.05)


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "tmp").mkdir()
    machine = Machine(tmp_path)
    # The simulator must sum in the order of the one-thread sites, as Adam magnifies rounding.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield machine
    torch.set_num_threads(threads)
    stop(machine.processes)


def test_a_trial_gives_the_simulators_model_and_leaves_nothing(
    machine, hospitals, tmp_path, assert_same_run
):
    # Kit names that FLARE would take for false and for a number, in an order of their own.
    pooled = (hospitals.root / "pooled.csv").read_text()
    renamed = pooled.replace(",north\n", ",(F)\n").replace(",south\n", ",2\n")
    (tmp_path / "a.csv").write_text(renamed)
    data = [f"data.table={tmp_path / 'a.csv'}", f"data.root={hospitals.root}"]
    with machine.holding(1):
        trial = machine.start("trial", *hospitals.small, *data, "--unmasked")
        until(trial, "Round 1/2")
        processes = family(trial)
        assert len(processes) >= 1 + 2 * 3  # the server and each site have one more for the job
        assert machine.listening(processes) == {"127.0.0.1"}
    assert "Unmasked, because of --unmasked" in machine.finish(trial)
    until_ended(processes)
    assert not list((tmp_path / "tmp").glob("fedad*"))
    [run] = Run.find(tmp_path / "runs")
    assert_same_run(run, hospitals.simulate(tmp_path / "simulated", "split=none", *data))
    assert list(run.result["sites"]) == ["F", "2"]


def test_a_killed_trial_leaves_neither_processes_nor_kits(machine, hospitals, tmp_path):
    endless = [f"data.table={hospitals.root / 'pooled.csv'}", "rounds=10000", "patience=null"]
    trial = machine.start("trial", *hospitals.small, *endless)
    until(trial, "joins a job")
    processes = family(trial)
    assert len(processes) >= 1 + 1 + 3  # with the watchdog
    assert list((tmp_path / "tmp").rglob("*.key"))
    trial.kill()
    until_ended(processes)
    assert not list((tmp_path / "tmp").iterdir())


def test_a_consortium_outlives_a_foreign_kit_a_killed_site_and_a_killed_server(
    machine, hospitals, tmp_path, assert_same_run
):
    """One story, since every start of a job costs many seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--server", "localhost", "--port", probe.getsockname()[1]]
    for folder in ("kits", "foreign"):
        machine.run("provision", folder, *address, "--sites", ",".join(SITES))

    def start_server():
        return machine.start("server", "kits/server", "output_dir=served", "device=cpu")

    def start_site(name, kits="kits"):
        data = [*hospitals.data, f"data.table={hospitals.table(name)}", "device=cpu"]
        return machine.start("site", f"{kits}/{name}", *data, "--allow-cut", "stage2")

    settings = ["split=stage2", "rounds=6"]

    def submit(*options):
        return machine.start("submit", "kits/admin", *hospitals.small, *settings, *options)

    server, sites = start_server(), {name: start_site(name) for name in SITES}
    for site in sites.values():
        until(site, "Connected")

    # The site does not trust the server; and if told to, the server does not trust the site.
    assert "do not accept each other" in machine.finish(start_site("north", "foreign"), 2)
    shutil.copy(tmp_path / "kits/north/startup/rootCA.pem", tmp_path / "foreign/north/startup")
    assert "do not accept each other" in machine.finish(start_site("north", "foreign"), 2)

    with machine.holding(1):
        job = submit("--timeout", 12)
        until(job, "Round 1/6")
        stop([sites["south"]])
    assert "Site south was lost" in machine.finish(job, 1)
    assert [run.status for run in Run.find(tmp_path / "served")] == ["failed"]
    until(start_site("south"), "Connected")

    with machine.holding(4):
        job = submit()
        until(job, "Round 4/6")
        killed = family(server)
        stop([server])
        until_ended(killed)
    assert "Lost the server" in machine.finish(job, 1)
    assert "Resuming after round" in job.text()
    server = start_server()

    said = machine.finish(submit())
    assert "Resuming after round 3." in said
    assert "Round 3/6" not in said
    [run] = Run.find(tmp_path / "runs")
    simulated = hospitals.simulate(tmp_path / "simulated", *settings, "u_shaped=true")
    assert run.result["masked"]
    assert_same_run(run, simulated, rtol=0, atol=1e-5)

    server.send_signal(signal.SIGINT)
    machine.finish(server, -signal.SIGINT)

    # Nothing that the server or its users hold names a person or a site's file.
    for folder in ("kits/server", "kits/admin", "served", "runs/" + run.path.name):
        for path in filter(lambda path: path.is_file(), (tmp_path / folder).rglob("*")):
            content = path.read_bytes()
            assert b"PATIENT" not in content
            assert str(hospitals.root).encode() not in content
