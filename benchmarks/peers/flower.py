"""Flower's simulation of FedAvg, with the ordinary loop's training as its client.

Two choices favour Flower: each of its processes builds the model and loads the data once, not once
per message, and the server validates by itself, which saves a second exchange in each round.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

import msgspec
import psutil
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.peers.loop import Trainer
from benchmarks.records import Job, Outcome, Round

_SECONDS_BETWEEN_LOOKS = 0.25
_trainers: list[Trainer] = []  # at most one, in each of Ray's processes


def run(job: Job, cpus: int) -> Outcome:
    trainer, rounds = Trainer(job), []
    client, server = ClientApp(), ServerApp()
    client.train()(lambda message, context: _train(job, cpus, message, context))

    def tally(replies: list[RecordDict], _: str) -> MetricRecord:
        done = [msgspec.json.decode(str(r["work"]["tally"]), type=Round) for r in _sorted(replies)]
        turns = [turn for one in done for turn in one.turns]
        samples, steps = sum(one.samples for one in done), sum(one.steps for one in done)
        rounds.append(Round(samples=samples, steps=steps, turns=turns))
        return MetricRecord()

    def validate(number: int, weights: ArrayRecord) -> MetricRecord | None:
        if number == 0:
            return None
        trainer.model.load_state_dict(weights.to_torch_state_dict())
        return MetricRecord({**trainer.validate(rounds[number - 1])})

    @server.main()
    def serve(grid: Grid, context: Context) -> None:
        strategy = FedAvg(
            fraction_evaluate=0.0,
            min_train_nodes=len(job.samples),
            min_available_nodes=len(job.samples),
            train_metrics_aggr_fn=tally,
        )
        first = ArrayRecord(trainer.model.state_dict())
        strategy.start(grid, first, job.warm_up + job.rounds, evaluate_fn=validate)

    cores = len(os.sched_getaffinity(0))
    if cpus > cores:
        raise SystemExit(f"--flower-cpus {cpus} is more than this machine's {cores} cores.")
    resources = {"num_cpus": cpus, "num_gpus": cpus / cores * (trainer.device.type == "cuda")}
    backend = {"client_resources": resources, "init_args": {"num_cpus": cores}}
    with _watch_memory() as sizes:
        run_simulation(server, client, len(job.samples), backend_config=backend)
    return Outcome(rounds, trainer.parameters, trainer.precision, memory=max(sizes))


def _train(job: Job, cpus: int, message: Message, context: Context) -> Message:
    fresh = not _trainers
    if fresh:
        torch.set_num_threads(cpus)
        _trainers.append(Trainer(job))
    trainer, tally = _trainers[0], Round()
    client = int(context.node_config["partition-id"])
    trainer.model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    warming = message.content["config"]["server-round"] <= job.warm_up
    if fresh or not (warming and job.short_warm_up):
        trainer.train(client, tally)
    reply = {
        "arrays": ArrayRecord(trainer.model.state_dict()),
        "metrics": MetricRecord({"num-examples": trainer.sizes[client], "client": client}),
        "work": ConfigRecord({"tally": msgspec.json.encode(tally).decode()}),
    }
    return Message(RecordDict(reply), reply_to=message)


def _sorted(replies: list[RecordDict]) -> list[RecordDict]:
    return sorted(replies, key=lambda reply: reply["metrics"]["client"])


@contextmanager
def _watch_memory() -> Iterator[list[int]]:
    """Sample the whole process tree, with each shared page counted once."""
    sizes, over = [0], Event()

    def watch() -> None:
        own, highest = psutil.Process(), 0
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            with suppress(psutil.NoSuchProcess):
                tree = [own, *own.children(recursive=True)]
                # Proportional sizes are slow to read, so only a new high is worth one.
                if (resident := sum(p.memory_info().rss for p in tree)) > 1.02 * highest:
                    sizes.append(sum(p.memory_full_info().pss for p in tree))
                    highest = resident

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        over.set()
        watcher.join()
