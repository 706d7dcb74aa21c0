"""How many training labels the imaging centre of a vertical run can read from its gradients.

    python -m benchmarks.vertical_labels data=covid_cxr data.root=DIR

It takes the settings of `fedad train`, for a task of two classes. The attack uses only what the
imaging centre receives: it splits a round's gradients by the side of their main direction that
they lie on. One known label then tells which group is which.
"""

import sys
from collections import defaultdict
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch

from fedad import pipeline
from fedad.config import load
from fedad.data import dataset as datasets
from fedad.training.requests import Train
from fedad.vertical.imaging import ImagingCentre
from fedad.vertical.requests import Backward, Forward


def recovered(settings: list[str]) -> dict[int, float]:
    """For each round, the share of the training scans whose label the attack gets right."""
    scans, gradients, answer = defaultdict(list), defaultdict(list), ImagingCentre.answer

    def listen(centre, request, tensors):
        if isinstance(request, Forward | Backward) and isinstance(centre.learner.request, Train):
            number = centre.learner.request.round
            if isinstance(request, Forward):
                scans[number].append(tensors["pictures"].cpu() // centre.loader.slices)
            else:
                gradients[number].append(tensors["gradient"].cpu())
        return answer(centre, request, tensors)

    with TemporaryDirectory() as folder, patch.object(ImagingCentre, "answer", listen):
        config = load(["setting=vertical", *settings, f"output_dir={folder}"])
        dataset = datasets.load(config)
        pipeline.run(config, dataset)
    shares = {}
    for number, parts in gradients.items():
        directions = torch.nn.functional.normalize(torch.cat(parts), eps=1e-30).numpy()
        side = directions @ np.linalg.svd(directions, full_matrices=False)[2][0] > 0
        right = np.mean(side == dataset.labels[torch.cat(scans[number])])
        shares[number] = float(max(right, 1 - right))
    return shares


if __name__ == "__main__":
    found = {f: recovered([*sys.argv[1:], f"backbone.fusion={f}"]) for f in ("sum", "concat")}
    for fusion, shares in found.items():
        last = max(shares)
        print(f"fusion={fusion}: {shares[1]:.1%} in round 1, {shares[last]:.1%} in round {last}")
