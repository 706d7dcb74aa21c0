"""Settings: their schema, and how they are composed from `conf/` and the command line."""

from fedad.config.arguments import typed_keys
from fedad.config.backbone import STAGES
from fedad.config.load import load
from fedad.config.schema import Config
from fedad.config.section import identity
from fedad.config.validate import from_stored

__all__ = ["STAGES", "Config", "from_stored", "identity", "load", "typed_keys"]
