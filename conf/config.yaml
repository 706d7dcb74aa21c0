# Later entries win, so a backbone, a data source, a method or a preset can bring its own defaults.
defaults:
  - _self_
  - launch: base
  - preprocess: base
  - partition: iid
  - backbone: resnet50
  - data: demo
  - agg: fedavg
  - experiment: null

view: axial
image_size: 224
oversample: true # repeat each client's rarer classes until all are equally common
augment:
  enabled: true
  flip: 0.5 # chance of a mirror image
  rotate: 10 # degrees, either way
  shift: 0.05 # share of the side
  zoom: 0.05
  noise: 0.01 # standard deviation, on intensities from 0 to 1

split: stage2 # the client's last stage
splitfed: v1 # v1: a server half per client, averaged; v2: one half that the clients share in turn
u_shaped: false # keep the classifier, the labels and the loss at the client
quantize: false # send activations and gradients as 8-bit integers

setting: federated
clients: 3
fraction: 1.0
weighting: size

rounds: 80
local_epochs: 1
batch_size: 32
optimizer: adam
lr: ${if_equal:${optimizer},sgd,0.01,1e-4}
table_lr: ${if_equal:${optimizer},sgd,0.05,null} # the table branch's own rate; null means lr
schedule: constant
weight_decay: 1e-4
clip: 1.0 # each side of the cut clips its own gradient norm; null turns it off
patience: 10 # rounds without a better validation loss; null turns early stopping off

seed: 0
fold: null

device: auto
precision: auto
output_dir: runs
cache_dir: ${oc.env:FEDAD_CACHE,null} # null means the user's cache folder
