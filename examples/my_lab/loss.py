"""A loss takes the head's outputs and the targets, and gives a value for each sample."""

from torch import Tensor
from torch.nn import functional


def focal(outputs: Tensor, targets: Tensor, gamma: float = 2.0) -> Tensor:
    """Cross-entropy with less weight on easy samples (Lin et al., 2017)."""
    entropy = functional.cross_entropy(outputs, targets, reduction="none")
    return (1 - (-entropy).exp()) ** gamma * entropy
