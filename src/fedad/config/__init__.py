"""Settings: their schema, and how they are composed from `conf/` and the command line."""

from fedad.config.load import load
from fedad.config.schema import STAGES, Config

__all__ = ["STAGES", "Config", "load"]
