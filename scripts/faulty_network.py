"""Deploy over a slow, lossy network that cuts a site off, and compare with an undisturbed run.

The server, the admin and three sites each get a network namespace, with a route only to each
other. The data is synthetic. Needs root, and Debian's iproute2, nftables, vde-switch and
vde-wirefilter. Other words go to `fedad deploy submit`.

examples:
  python scripts/faulty_network.py
  python scripts/faulty_network.py --reset
  python scripts/faulty_network.py backbone=test_resnet backbone.weights=none image_size=32 rounds=3
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SITES = ("east", "north", "south")
ADDRESSES = {
    host: f"192.0.2.{number}" for number, host in enumerate(("server", "admin", *SITES), 1)
}
DATA = ["data=table", "data.features=[age,score]"]
JOB = ["backbone=mlp", "rounds=20", "patience=null", "precision=fp32"]
LONGEST_WAIT = 1800  # seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--delay", type=int, default=50, help="milliseconds each way (%(default)s)")
    add("--loss", type=float, default=1, help="percent of packets each way (%(default)s)")
    add(
        "--partition",
        type=float,
        default=60,
        help="seconds without south and the admin (%(default)s)",
    )
    add("--reset", action="store_true", help="the partition also breaks their connections")
    add("--against", type=Path, metavar="RUN", help="an undisturbed run, if there is one already")
    add("--folder", type=Path, help="a new folder, to keep the logs and runs in")
    options, settings = parser.parse_known_args()
    if os.getpid() != 1:
        return isolate(options.folder, options.against)

    write_data()
    words = [*DATA, *{word.partition("=")[0]: word for word in (*JOB, *settings)}.values()]
    run("ip link set lo up")
    build_network(options.delay, options.loss)
    deploy(words, options.partition, options.reset)
    if not options.against:
        finish(start(None, "trial", *words, "data.table=scans.csv", "output_dir=undisturbed"))
    return compare(Path("runs"), options.against or Path("undisturbed"))


def isolate(folder: Path | None, against: Path | None) -> int:
    """Run again as the first process of new namespaces. All in them ends when that one does."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch, "consortium")
        folder.mkdir(parents=True)
        unshare = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--kill-child"]
        script = [sys.executable, "-u", str(Path(__file__).resolve()), *sys.argv[1:]]
        if against:
            script.append(f"--against={against.resolve()}")
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": scratch}
        words = [*unshare, "--mount-proc", *script]
        return subprocess.run(words, cwd=folder, env=environment).returncode


def write_data() -> None:
    import numpy as np
    import pandas as pd
    from PIL import Image

    random, rows = np.random.default_rng(0), []
    for number in range(180):
        case, image = number % 2, f"{number}.png"
        Image.fromarray(random.integers(0, 200 + 20 * case, (32, 32), np.uint8)).save(image)
        age, score = random.normal(70, 8), random.normal(case)
        rows.append((image, f"P{number}", SITES[number % 3], ("CN", "AD")[case], age, score))
    columns = ["image", "subject", "site", "label", "age", "score"]
    pd.DataFrame(rows, columns=columns).to_csv("scans.csv", index=False)


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL)


def firewall(host: str, command: str) -> None:
    run(f"ip netns exec {host} nft '{command}'")


def build_network(delay: int, loss: float) -> None:
    """One bridge, which the server is on and the others reach through a wire with a delay."""
    run("mkdir -p /run/netns", "mount -t tmpfs names /run/netns", "ip link add net up type bridge")
    for host, address in ADDRESSES.items():
        run(
            f"ip netns add {host}",
            f"ip link add to-{host} up type veth peer name eth0 netns {host}",
            f"ip -n {host} address add {address}/24 dev eth0",
            f"ip -n {host} link set eth0 up",
            f"ip -n {host} link set lo up",
        )
        firewall(host, "add table ip faults")
        for order, chain in enumerate(("partition", "loss", "stale")):
            hook = f"type filter hook input priority {order};"
            firewall(host, f"add chain ip faults {chain} {{ {hook} }}")
        lost = f"numgen random mod 10000 < {round(100 * loss)}"
        firewall(host, f"add rule ip faults loss iifname eth0 {lost} counter drop")
        if host == "server":
            run("ip link set to-server master net")
            continue
        quiet = f"</dev/null >>wire-{host}.log 2>&1"
        wire = f"sleep infinity | wirefilter -v $TMPDIR/{host}:tap://b-{host} -d {delay}"
        run(
            f"ip link add br-{host} up type bridge",
            f"ip link set to-{host} master br-{host}",
            *(f"ip tuntap add {end}-{host} mode tap" for end in "ab"),
            f"ip link set a-{host} up master br-{host}",
            f"ip link set b-{host} up master net",
            f"vde_switch --daemon --hub --tap a-{host} --sock $TMPDIR/{host} {quiet}",
            f"setsid -f sh -c '{wire}' {quiet}",
        )


def partition(hosts: tuple[str, ...], seconds: float, reset: bool) -> None:
    """With `reset`, the open connections are refused afterwards, as by a restarted firewall."""
    for host in hosts:
        listing = ["ip", "netns", "exec", host, "ss", "-Htn", "dst", ADDRESSES["server"]]
        sockets = subprocess.check_output(listing, text=True).splitlines()
        ports = ", ".join(line.split()[3].rpartition(":")[2] for line in sockets)
        for end, peer, port in ((host, "server", "dport"), ("server", host, "sport")):
            firewall(end, f"add rule ip faults partition ip saddr {ADDRESSES[peer]} drop")
            if reset:
                old = f"ip saddr {ADDRESSES[peer]} tcp {port} {{ {ports} }} tcp flags & rst == 0"
                firewall(end, f"add rule ip faults stale {old} reject with tcp reset")
    print(f"Cut off for {seconds:g} seconds: {', '.join(hosts)}.")
    time.sleep(seconds)
    for host in ("server", *hosts):
        firewall(host, "flush chain ip faults partition")


def start(host: str | None, *words: str) -> tuple[subprocess.Popen[bytes], Path]:
    """Start `fedad deploy` on a host, or on loopback. Returns its process and its log."""
    log = Path(f"{host or words[0]}.log")
    enter = ["ip", "netns", "exec", host] if host else []
    with log.open("w") as file:
        command = [*enter, sys.executable, "-u", "-m", "fedad", "deploy", *words, "device=cpu"]
        return subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT), log


def finish(started: tuple[subprocess.Popen[bytes], Path]) -> None:
    process, log = started
    if process.wait(LONGEST_WAIT):
        sys.exit(log.read_text())


def deploy(job: list[str], seconds: float, reset: bool) -> None:
    kits = f"kits --server {ADDRESSES['server']} --sites {','.join(SITES)}"
    run(f"{sys.executable} -m fedad deploy provision {kits}")
    start("server", "server", "kits/server", "output_dir=served")
    for site in SITES:
        start(site, "site", f"kits/{site}", *DATA, "data.table=scans.csv", f"output_dir={site}")
    submit, log = start("admin", "submit", "kits/admin", *job)
    deadline = time.monotonic() + LONGEST_WAIT
    while "Round 1/" not in log.read_text():
        if submit.poll() is not None or time.monotonic() > deadline:
            sys.exit(log.read_text())
        time.sleep(0.1)
    partition(("south", "admin"), seconds, reset)
    finish((submit, log))
    rule = subprocess.getoutput("ip netns exec server nft list chain ip faults loss")
    print("Lost at random on the way to the server:", *re.findall(r"packets \d+ bytes \d+", rule))


def compare(faulty: Path, undisturbed: Path) -> int:
    from safetensors.numpy import load_file

    from fedad.results.run import Run

    models = []
    for name, folder in (("Faulty", faulty), ("Undisturbed", undisturbed)):
        [found] = Run.find(folder)
        assert found.history is not None
        seconds = found.history["seconds"]
        print(
            f"{name}: a round took {seconds.median():.2f} s (median), {seconds.max():.1f} at most"
        )
        models.append(load_file(found.path / "model.safetensors"))
    gap = max(abs(models[0][name] - tensor).max() for name, tensor in models[1].items())
    print(f"The largest difference in a weight is {gap:g}.")
    return int(gap != 0)


if __name__ == "__main__":
    sys.exit(main())
