"""The papers that a methods text cites."""

import re

_ADAPTIVE = ("Reddi et al. 2021", "Adaptive federated optimization. ICLR")
# By the name under which fedad knows each method, without a depth such as the 50 of resnet50.
_PAPERS = {
    "youden": ("Youden 1950", "Index for rating diagnostic tests. Cancer"),
    "platt": (
        "Platt 1999",
        "Probabilistic outputs for support vector machines and comparisons to regularized "
        "likelihood methods. Advances in Large Margin Classifiers",
    ),
    "fedavg": (
        "McMahan et al. 2017",
        "Communication-efficient learning of deep networks from decentralized data. AISTATS",
    ),
    "fedavgm": (
        "Hsu et al. 2019",
        "Measuring the effects of non-identical data distribution for federated visual "
        "classification. arXiv:1909.06335",
    ),
    "fedprox": ("Li et al. 2020", "Federated optimization in heterogeneous networks. MLSys"),
    "fedadam": _ADAPTIVE,
    "fedyogi": _ADAPTIVE,
    "fednova": (
        "Wang et al. 2020",
        "Tackling the objective inconsistency problem in heterogeneous federated optimization. "
        "NeurIPS",
    ),
    "scaffold": (
        "Karimireddy et al. 2020",
        "SCAFFOLD: stochastic controlled averaging for federated learning. ICML",
    ),
    "fedbn": (
        "Li et al. 2021",
        "FedBN: federated learning on non-IID features via local batch normalization. ICLR",
    ),
    "vertical": (
        "Vepakomma et al. 2018",
        "Split learning for health: distributed deep learning without sharing raw patient data. "
        "arXiv:1812.00564",
    ),
    "splitfed": (
        "Thapa et al. 2022",
        "SplitFed: when federated learning meets split learning. AAAI",
    ),
    "resnet": ("He et al. 2016", "Deep residual learning for image recognition. CVPR"),
    "densenet": ("Huang et al. 2017", "Densely connected convolutional networks. CVPR"),
    "lora": ("Hu et al. 2022", "LoRA: low-rank adaptation of large language models. ICLR"),
    "adam": ("Kingma and Ba 2015", "Adam: a method for stochastic optimization. ICLR"),
    "adamw": ("Loshchilov and Hutter 2019", "Decoupled weight decay regularization. ICLR"),
    "n4": (
        "Tustison et al. 2010",
        "N4ITK: improved N3 bias correction. IEEE Transactions on Medical Imaging 29(6)",
    ),
    "dpsgd": ("Abadi et al. 2016", "Deep learning with differential privacy. ACM CCS"),
    "prv": ("Gopi et al. 2021", "Numerical composition of differential privacy. NeurIPS"),
    "bootstrap": ("Rubin 1981", "The Bayesian bootstrap. Annals of Statistics 9(1)"),
    "holm": (
        "Holm 1979",
        "A simple sequentially rejective multiple test procedure. Scandinavian Journal of "
        "Statistics 6(2)",
    ),
}


def cite(name: str) -> str:
    """A citation to follow a method's name, as in " (He et al. 2016)". Empty if none is known."""
    paper = _PAPERS.get(name) or _PAPERS.get(re.sub(r"\d+$", "", name))
    return f" ({paper[0]})" if paper else ""


def references(text: str) -> str:
    """A paragraph that lists the papers which `text` cites."""
    cited = sorted({paper for paper in _PAPERS.values() if f"({paper[0]})" in text})
    return (
        " ".join(["References.", *(f"{authors}: {title}." for authors, title in cited)])
        if cited
        else ""
    )
