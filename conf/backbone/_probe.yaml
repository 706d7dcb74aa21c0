# The network of experiment=probe, unless another backbone is chosen.
defaults:
  - _base

name: ${_probe.name}
networks: ${_probe.networks}
reads_table: ${_probe.reads_table}
