"""Try a seeded sample of timm's models: each must train a step, or be refused with the reason.

    python scripts/timm_sample.py [--count 50] [--seed 0] [NAME ...]

Models have random weights and get the smallest images that fedad takes, which it enlarges if a
model needs its own size. The step goes through the model's middle cut, and its gradients are
compared with those of the uncut model. Each model runs in a process of its own, and needs about
12 bytes of memory for each parameter. One with more than --most-parameters is listed as not tried,
and another is drawn in its place.
"""

import argparse
import math
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import timm
import torch

from fedad.config import load
from fedad.errors import FedadError
from fedad.models.network import Network
from fedad.models.settings import ModelSettings
from fedad.models.split import SplitModel


def attempt(name: str, most_parameters: float = math.inf) -> tuple[str, str]:
    """The outcome ("trains", "refused" or "not tried") and its details. A failure is raised."""
    with torch.device("meta"):
        size = sum(p.numel() for p in timm.create_model(name, num_classes=0).parameters())
    if size > most_parameters:
        return "not tried", f"{size:,} parameters"
    try:
        config = load(
            [f"backbone={name}", "backbone.weights=none", "image_size=32", "backbone.dropout=0"]
        )
        network = Network(ModelSettings.of(config), outputs=2)
    except FedadError as error:
        return "refused", str(error)
    network.run_on(torch.device("cpu"), torch.float32)
    cut = network.cuts[len(network.cuts) // 2]
    batch = {"image": torch.rand(2, 1, 32, 32)}

    def gradient_norms(model: SplitModel) -> torch.Tensor:
        network.zero_grad()
        torch.manual_seed(0)
        sent, held = model.client_forward(batch)
        outputs = network.head(held | model.server_forward(sent))
        torch.nn.functional.cross_entropy(outputs, torch.tensor([0, 1])).backward()
        return torch.stack([p.grad.norm() for p in network.parameters() if p.requires_grad])

    whole, split = (gradient_norms(SplitModel(network, where)) for where in ("none", cut))
    torch.testing.assert_close(split, whole, rtol=1e-3, atol=1e-4 * whole.max().item())
    trained = [parameter for parameter in network.images.parameters() if parameter.requires_grad]
    strongest = max(trained, key=lambda parameter: parameter.grad.abs().max())
    before = strongest.detach().clone()
    torch.optim.SGD(trained, lr=0.1).step()
    assert not torch.equal(strongest, before), "the step changed nothing"
    (trunk,) = network.trunks.values()
    side = trunk.prepare(batch["image"]).shape[-1]
    return "trains", f"at {side} px, cuts: {' '.join(network.cuts)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="models to try in place of a sample")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-parameters", type=float, default=7e8)
    options = parser.parse_args()
    drawn = random.Random(options.seed).sample(timm.list_models(), 2 * options.count)
    outcomes: Counter[str] = Counter()
    for name in options.names or drawn:
        if outcomes.total() - outcomes["not tried"] == options.count:
            break
        with ProcessPoolExecutor(1) as pool:
            try:
                outcome, details = pool.submit(attempt, name, options.most_parameters).result()
            except Exception as error:
                outcome, details = "FAILED", f"{type(error).__name__}: {error}"
        outcomes[outcome] += 1
        print(f"{name:45} {outcome:10} {details}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
