"""`fedad deploy`: the same experiment on separate sites."""

import argparse
import math
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from fedad.config import STAGES
from fedad.console import say
from fedad.errors import ConfigError
from fedad.files import user_path

_ABOUT = """\
Train on separate machines, each reading only its own data, over NVIDIA FLARE with mutual TLS.
Updates and counts are masked, so that the server learns only their sums over all the sites.
A job is unsplit unless you type split=STAGE, and then U-shaped unless you type u_shaped=false.

examples:
  fedad deploy trial experiment=quick
  fedad deploy provision kits --server fl.example.org --sites turin,oslo
  fedad deploy server kits/server
  fedad deploy site kits/turin data=table data.table=scans.csv
  fedad deploy submit kits/admin data=table backbone=resnet18 rounds=20"""


def main(argv: list[str]) -> int:
    options, overrides = _parser().parse_known_args(argv)
    if find_spec("nvflare") is None:
        raise ConfigError("fedad deploy needs NVIDIA FLARE: pip install 'fedad[deploy]'")
    options.action(options, overrides)
    return 0


def _parser() -> argparse.ArgumentParser:
    from fedad.deploy.machine import Consent, Matching

    parser = argparse.ArgumentParser(
        prog="fedad deploy",
        description=_ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
    for action, usage, about in (
        (_trial, "[key=value ...]", "run a server and the data's sites here, then clean up"),
        (_provision, "DIR --server HOST --sites A,B", "make the kits of a consortium"),
        (_add_site, "DIR --sites C", "make a new site's kit or, if DIR is a kit, accept the site"),
        (_server, "KIT [device=... output_dir=...]", "run the server until stopped"),
        (_site, "KIT data=... [data.KEY=...]", "check a site's data, and serve it until stopped"),
        (_submit, "KIT [key=value ...]", "run or resume a job, and fetch its run folder"),
    ):
        name = action.__name__.lstrip("_").replace("_", "-")
        parsers[name] = one = actions.add_parser(
            name, help=about, description=about, usage=f"%(prog)s {usage}", allow_abbrev=False
        )
        one.set_defaults(action=action)
        if name != "trial":
            one.add_argument("folder", type=user_path, metavar=usage[:3])

    add = parsers["provision"].add_argument
    add("--server", required=True, metavar="HOST", help="the name that sites reach the server by")
    add("--port", type=int, default=8002, help="the server's one open port (%(default)s)")
    add("--sites", required=True, type=_names, metavar="A,B", help="the sites' names")
    add = parsers["add-site"].add_argument
    add("--sites", required=True, type=_names, metavar="C", help="the new sites' names")
    add = parsers["site"].add_argument
    about = "let the server learn this site's own update and counts, if a job needs them"
    add("--allow-unmasked", action="store_true", help=about)
    about = "the sites whose masked sum this one is part of (all in its kit)"
    add("--sum-with", type=_names, metavar="A,B", help=about)
    add("--allow-cut", choices=STAGES, help="send activations from this stage or a later one")
    add("--allow-labels", action="store_true", help="send labels too, for u_shaped=false")
    about = "as the clinic of a vertical job: send this site gradients, which reveal labels"
    add("--allow-gradients-to", metavar="SITE", help=about)
    about = "as its imaging centre: send this site the image branch's outputs"
    add("--allow-outputs-to", metavar="SITE", help=about)
    about = (
        "find people who are at another site too: count shared IDs and images (the default), also "
        "name those who must be left out, count only images as the IDs are this site's own, or none"
    )
    add("--match", choices=get_args(Matching), default=Consent().matching, help=about)
    about = "run only private jobs, whose epsilons may add up to this over the site's lifetime"
    add("--budget", type=float, metavar="EPSILON", help=about)
    about = "the same for delta (%(default)s)"
    add("--budget-delta", type=float, default=Consent().budget_delta, metavar="DELTA", help=about)
    about = "the record of what jobs have cost (KIT-ledger.json, beside the kit)"
    add("--ledger", type=user_path, metavar="FILE", help=about)
    add = parsers["submit"].add_argument
    add("--sites", type=_names, metavar="A,B", help="the sites that take part (all)")
    add("--images-at", metavar="SITE", help="for setting=vertical: the site that has the scans")
    for name in ("server", "site"):
        about = "let jobs import this module of yours; may be repeated"
        add = parsers[name].add_argument
        add("--allow", action="extend", type=_names, default=[], metavar="MODULE", help=about)
    for name in ("site", "trial"):
        about = "the fewest people that a count or a sum may cover (%(default)s)"
        add = parsers[name].add_argument
        add("--min-people", type=int, default=Consent().min_people, metavar="N", help=about)
    for name in ("submit", "trial"):
        add = parsers[name].add_argument
        about = "show the server each site's own values, which gives scores per site"
        add("--unmasked", action="store_true", help=about)
        add("--quorum", type=int, metavar="N", help="go on while this many sites remain (all)")
        about = "how long a site or the server may be silent (%(default)s)"
        add("--timeout", type=float, default=300, metavar="SECONDS", help=about)
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _trial(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.deploy.job import configure
    from fedad.deploy.trial import trial

    trial(
        configure(overrides), options.quorum, options.timeout, options.unmasked, options.min_people
    )


def _provision(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.deploy.provision import AUTHORITY, provision

    if overrides:
        raise ConfigError(f"provision does not take {overrides[0]}. List sites as --sites A,B")
    provision(options.folder, options.server, options.port, options.sites)
    say(
        f"{options.folder} holds the kits server, admin, {', '.join(options.sites)}. Each has a "
        "private key: give it to its owner only, by a safe way. Give nobody "
        f"{AUTHORITY}, which can sign more kits: keep it off the server, or delete it."
    )


def _add_site(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.deploy.kit import CARD
    from fedad.deploy.provision import add_kits, admit

    folder, sites = options.folder, options.sites
    if overrides or not sites:
        raise ConfigError("add-site takes a folder, and the new sites as --sites C,D")
    if (folder / CARD).exists():
        say(f"The consortium of {folder} is now {', '.join(admit(folder, sites).sites)}.")
        return
    add_kits(folder, sites)
    say(
        f"{folder} now holds a kit for {', '.join(sites)}: give it to its owner only. The admin "
        f"and each other site then run `fedad deploy add-site KIT --sites {','.join(sites)}` on "
        "their own kit."
    )


def _server(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.deploy.kit import Kit
    from fedad.deploy.machine import Consent, MachineSettings

    kit = Kit.open(options.folder, "server")
    machine = MachineSettings.typed(overrides, Consent(tuple(options.allow)), site=False)
    message = f"Serving at {kit.address}, with runs under {machine.output_dir}."
    _become(*kit.prepare(machine), message)


def _site(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.data.sources import Lacks
    from fedad.deploy import site_data
    from fedad.deploy.kit import Kit
    from fedad.deploy.machine import Consent, MachineSettings

    kit = Kit.open(options.folder, "site")
    name, peers = kit.card.name, options.sum_with
    kit.known("--allow-gradients-to", [*filter(None, [options.allow_gradients_to])])
    kit.known("--allow-outputs-to", [*filter(None, [options.allow_outputs_to])])
    if kit.card.joined_alone and not (peers or options.allow_unmasked):
        raise ConfigError(
            f"{name} was added alone. A server that has sums from before can subtract them, and "
            "so learn this site's own counts, table sums and first update. To accept that, add "
            f"--sum-with {','.join(kit.card.sites)}"
        )
    consent = Consent(
        modules=tuple(options.allow),
        sum_with=frozenset({name, *kit.known("--sum-with", peers)}) if peers else None,
        unmasked=options.allow_unmasked,
        cut=options.allow_cut,
        labels=options.allow_labels,
        min_people=options.min_people,
        matching=options.match,
        gradients_to=options.allow_gradients_to,
        outputs_to=options.allow_outputs_to,
        budget=options.budget,
        budget_delta=options.budget_delta,
        ledger=str(options.ledger.absolute()) if options.ledger else f"{kit.path}-ledger.json",
    )
    machine = MachineSettings.typed(overrides, consent, site=True)
    process = kit.prepare(machine)
    lacks: Lacks = "labels" if consent.outputs_to else "files" if consent.gradients_to else None
    rows = site_data.read(machine.data, name, machine.task, lacks).rows
    scans = "synthetic scans" if machine.data.name == "demo" else "scans"
    say(f"Site {name} has {len(rows)} {scans} of {rows['subject'].nunique()} people.")
    if options.budget:
        say(f"It has spent epsilon {machine.ledger.spent()[0]:g} of {options.budget:g}.")
    kit.await_server(math.inf)
    _become(*process, f"Connected to {kit.address}, and waiting for jobs.")


def _become(words: list[str], environment: dict[str, str], message: str) -> None:
    """Turn into FLARE's process, so that a signal or a service manager reaches it directly."""
    say(f"{message} Ctrl-C stops it.")
    sys.stdout.flush()
    os.execve(words[0], words, environment)


def _submit(options: argparse.Namespace, overrides: list[str]) -> None:
    from fedad.deploy.job import DeployedJob, configure
    from fedad.deploy.kit import Kit
    from fedad.deploy.machine import unshared
    from fedad.deploy.submit import submit

    kit, config = Kit.open(options.folder, "admin"), configure(overrides)
    sites = kit.known("--sites", options.sites or kit.card.sites)
    if config.roles_from is not None:
        raise ConfigError(
            "roles_from names a folder at each site, which a job cannot do. Start each site with "
            "roles_from=RUN-at-SITE, its own folder of the earlier run"
        )
    if unused := unshared(overrides):
        say(f"Each machine has its own {', '.join(unused)}, so the job does not set them.")
    job = DeployedJob.of(
        config, sites, options.quorum, options.timeout, options.unmasked, options.images_at
    )
    submit(kit, job, Path(config.output_dir))
