"""A plain PyTorch loop of federated averaging, as it is usually written or as an expert tunes it.

It has no cut and writes no checkpoint, so it does a little less than fedad.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.peers.data import Oversampler, Scans
from benchmarks.peers.model import Model
from benchmarks.records import Job, Outcome, Round

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_GPU_WORKERS = 4


class Trainer:
    """One model, and a loader for each client and for validation."""

    def __init__(self, job: Job, tuned: bool = False) -> None:
        self.settings, self.tuned = job.settings, tuned
        self.device = torch.device(job.settings["device"])
        self.precision = job.precision if tuned else "fp32"
        arrays = dict(np.load(Path(job.folder, "data.npz")))
        self.model = Model(job.settings, arrays).to(self.device)
        self.trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.parameters = sum(p.numel() for p in self.trainable)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        if tuned and "images" in arrays:
            self.model.to(memory_format=_CHANNELS_LAST[arrays["images"].ndim + 1])
            torch.backends.cudnn.benchmark = True

        # On a CPU, workers would only take cores from the network.
        feeds_gpu = self.device.type == "cuda" and "images" in arrays
        options: dict[str, Any] = {
            "batch_size": job.settings["batch_size"],
            "num_workers": min(_GPU_WORKERS, len(os.sched_getaffinity(0))) if feeds_gpu else 0,
            "persistent_workers": feeds_gpu,
            "pin_memory": feeds_gpu and tuned,
        }
        rows = [arrays[f"train-{client}"] for client in range(len(job.samples))]
        scans = Scans(arrays, job.settings["augment"])
        self.sizes = [len(own) for own in rows]
        self.loaders = [
            DataLoader(scans, sampler=Oversampler(own, arrays["labels"]), **options) for own in rows
        ]
        self.validation = DataLoader(Scans(arrays, None), sampler=arrays["val"].tolist(), **options)

    def train(self, client: int, tally: Round) -> float:
        """Run a client's local epochs with a fresh optimizer, and return its summed loss."""
        started, settings = time.perf_counter(), self.settings
        self.model.train()
        optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[settings["optimizer"]](
            self.trainable,
            lr=settings["lr"],
            weight_decay=settings["weight_decay"],
            fused=self.tuned or None,
        )
        summed: Any = 0.0
        for _ in range(settings["local_epochs"]):
            for inputs, labels in self.loaders[client]:
                optimizer.zero_grad()
                loss = functional.cross_entropy(self._logits(inputs), self._place(labels))
                self.scaler.scale(loss).backward()
                if settings["clip"]:
                    self.scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(self.trainable, settings["clip"])
                self.scaler.step(optimizer)
                self.scaler.update()
                summed += (loss.detach() if self.tuned else loss.item()) * len(labels)
                tally.steps += 1
                tally.samples += len(labels)
        summed = float(summed)
        tally.turns.append(time.perf_counter() - started)
        return summed

    @torch.no_grad()
    def validate(self, tally: Round) -> dict[str, float]:
        """End the round."""
        self.model.eval()
        batches = [(self._logits(inputs), labels) for inputs, labels in self.validation]
        logits, labels = (torch.cat(column).cpu() for column in zip(*batches, strict=True))
        scores = {
            "loss": functional.cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
        }
        tally.evaluated, tally.ended = len(labels), time.perf_counter()
        return scores

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, _DTYPES[self.precision], self.precision != "fp32"):
            return self.model(**{name: self._place(t) for name, t in inputs.items()}).float()

    def _place(self, tensor: Tensor) -> Tensor:
        if not self.tuned:
            return tensor.to(self.device)
        layout = _CHANNELS_LAST.get(tensor.ndim, torch.preserve_format)
        return tensor.to(self.device, memory_format=layout, non_blocking=True)


def run(job: Job, tuned: bool = False) -> Outcome:
    trainer = Trainer(job, tuned)
    model, rounds = trainer.model, []
    weights = _copy(model)
    for number in range(job.warm_up + job.rounds):
        tally, states = Round(), []
        sizes = trainer.sizes[:1] if number < job.warm_up and job.short_warm_up else trainer.sizes
        for client in range(len(sizes)):
            model.load_state_dict(weights)
            trainer.train(client, tally)
            states.append(_copy(model))
        shares = [size / sum(sizes) for size in sizes]
        weights = {
            name: sum(state[name] * share for state, share in zip(states, shares, strict=True))  # type: ignore[misc]
            for name in weights
        }
        model.load_state_dict(weights)
        trainer.validate(tally)
        rounds.append(tally)
    return Outcome(rounds, trainer.parameters, trainer.precision)


def _copy(model: Model) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
