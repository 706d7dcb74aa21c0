# Your own source. Any data.KEY=VALUE that fedad does not know is passed to it.
defaults:
  - _base

name: custom
_target_: ???
