# Your own loss. Any other loss.KEY=VALUE is passed to it.
_target_: ???
