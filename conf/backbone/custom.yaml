# Your own network. Any backbone.KEY=VALUE that fedad does not know is passed to it.
defaults:
  - _base

name: custom
_target_: ???
networks: [custom]
weights: none
