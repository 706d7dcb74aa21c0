"""`fedad train`: one run, or a sweep."""

import textwrap

import msgspec
from omegaconf import OmegaConf

import fedad
from fedad.config import keys, load
from fedad.config.arguments import Arguments
from fedad.config.compose import Composer
from fedad.errors import ConfigError

_HELP = """\
usage: fedad train [key=value ...] [-m] [--config-dir DIR] [--show]

Train one model, or with -m one for every combination of the listed values. Each run gets a
folder under output_dir. Repeating a command skips finished runs and resumes unfinished ones.

examples:
  fedad train experiment=quick
  fedad train experiment=probe data=table data.table=FILE
  fedad train backbone=resnet50 agg=fedprox agg.mu=0.01 clients=7
  fedad train data=table data.table=scans.csv 'data.classes=[CN,AD]'
  fedad train backbone=custom backbone._target_=my_module.MyNet backbone.depth=3
  fedad train -m agg=fedavg,fedprox seed=0,1,2
  fedad train -m hydra/sweeper=optuna 'lr=tag(log,interval(1e-5,1e-2))' agg=fedavg,fedprox
  fedad train -m experiment=grid hydra/launcher=submitit_slurm

main settings, with their defaults (a data source, backbone or preset may bring its own):
{settings}

options:
  -m, --multirun     run a sweep
  --config-dir DIR   also read your own files, such as DIR/experiment/NAME.yaml
  --show             print every setting of this run, and stop

exit status: 0 done, 1 a run failed, 2 bad settings or data"""

_MAIN_SETTINGS = {
    "experiment": "a preset: {}",
    "data": "{}",
    "data.root": "the data set's folder",
    "data.table": "a table with the columns image, label, subject and, if known, site",
    "data.classes": "the labels to keep, as in [CN,AD]",
    "view": "for 3D scans: {}",
    "image_size": "pixels a side",
    "backbone": "{}; or any timm model, such as convnext_tiny",
    "backbone.weights": "imagenet, none or a .safetensors file",
    "split": "the client's last stage: {}",
    "setting": "{}",
    "agg": "{}",
    "partition": "how people are dealt to clients: {}",
    "clients": "how many there are",
    "fraction": "the share of clients that train in a round",
    "rounds": "the most rounds to run",
    "local_epochs": "passes over a client's data in a round",
    "batch_size": "scans in a step",
    "lr": "the learning rate",
    "select": "the validation measure that picks the best round: {}",
    "patience": "rounds without a better validation score before stopping; null never stops",
    "search": "true leaves the test people aside until `fedad test`",
    "threshold": "youden, or the probability from which the second class is predicted",
    "target_sensitivity": "fits the threshold to this sensitivity on validation data",
    "recalibrate": "true fits the probabilities to validation data",
    "privacy.epsilon": "differential privacy for each person, on all that leaves a site",
    "seed": "fixes the split, the clients and the training",
    "fold": "the test fold of a cross-validation, from 0",
    "folds": "how many folds there are",
    "test_site": "a site that is the whole test set, and trains nothing",
    "roles_from": "an earlier run, whose people keep their roles",
    "device": "{}",
    "precision": "{}",
    "output_dir": "where run folders go",
}


def main(argv: list[str]) -> int:
    if "-h" in argv or "--help" in argv:
        print(_HELP.format(settings=_settings()))
    elif "--show" in argv:
        words = [word for word in argv if word != "--show"]
        if Arguments.read(words).sweep:
            raise ConfigError("--show prints one run: leave out -m, and give each key one value.")
        config = load(words)
        print(msgspec.yaml.encode(config).decode(), end="")
    elif Arguments.read(argv).sweep:
        fedad.sweep(*argv)
    else:
        fedad.train(*argv)
    return 0


def _settings() -> str:
    """Defaults and choices come from `conf/` and the schema, so that the help cannot go stale."""
    composer = Composer()
    defaults = OmegaConf.create(msgspec.to_builtins(load()))
    lines = []
    for key, about in _MAIN_SETTINGS.items():
        default = OmegaConf.select(defaults, f"{key}.name" if key in keys.SECTIONS else key)
        start = f"  {key}={keys.show(default)}".ljust(29)
        text = about.format(keys.either(composer.options(key) or keys.choices(key)))
        lines.append(textwrap.fill(text, 96, initial_indent=start, subsequent_indent=" " * 29))
    return "\n".join(lines)
