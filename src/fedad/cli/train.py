"""`fedad train`: one run, or a sweep."""

import textwrap

import msgspec
from omegaconf import OmegaConf

import fedad
from fedad.config import keys, load
from fedad.config.arguments import Arguments
from fedad.config.compose import Composer
from fedad.config.meanings import documented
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

_MAIN_SETTINGS = """
    experiment data data.root data.table data.classes task view image_size backbone backbone.weights
    split setting agg partition clients fraction rounds local_epochs batch_size lr select patience
    search threshold target_sensitivity recalibrate privacy.epsilon seed fold folds test_site
    roles_from device precision output_dir
"""
_GROUPS = {
    "experiment": "a preset",
    "data": "how the data is stored",
    "backbone": "any timm model, such as convnext_tiny, or a preset",
    "agg": "the federated method",
    "partition": "how people are dealt to clients",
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
    """Meanings, defaults and choices come from `conf/` and the schema, so none goes stale."""
    composer = Composer()
    defaults = OmegaConf.create(msgspec.to_builtins(load()))
    meanings = {
        setting.key: setting.meaning
        for name in ("config", "data/_base", "backbone/_base")
        for setting in documented(name)
    } | _GROUPS
    lines = []
    for key in _MAIN_SETTINGS.split():
        default = OmegaConf.select(defaults, f"{key}.name" if key in keys.SECTIONS else key)
        start = f"  {key}={keys.show(default)}".ljust(29)
        options = composer.options(key) or keys.choices(key)
        text = f"{meanings[key]} ({keys.either(options)})" if options[1:] else meanings[key]
        lines.append(textwrap.fill(text, 96, initial_indent=start, subsequent_indent=" " * 29))
    return "\n".join(lines)
