# Later entries win, so a backbone, a data source, a method or a preset can bring its own defaults.
# A key that starts with _ is no setting, but a table that settings look their values up in.
# The comment beside a setting is its entry in `fedad train --help` and in docs/settings.md.
defaults:
  - _self_
  - launch: base
  - preprocess: base
  - partition: iid
  - backbone: resnet50
  - _table: null # chosen for you with backbone=mlp
  - data: demo
  - agg: fedavg
  - loss: null # the task's own
  - _private: null # chosen for you when privacy.epsilon is set
  - experiment: null

## Task and input
task: classification # what to predict: a class, a number, or the time to an event
horizon: null # of survival: the time by which risk is stated; null is about the median event's
view: axial # the plane of a 3D scan, several as in [axial,coronal], or the whole volume
image_size: 224 # pixels a side
oversample: ${_oversample.${task}} # repeat each client's rarer classes until all are equally common
_oversample: {classification: true, regression: false, survival: false}
augment:
  enabled: true # change each training image at random
  flip: 0.5 # the chance of a mirror image
  rotate: 10 # degrees, either way
  shift: 0.05 # as a share of the side
  zoom: 0.05 # as a share of the size
  noise: 0.01 # its standard deviation, on intensities from 0 to 1

## The cut
split: ${_split.${setting}} # the client's last stage; with none, the client holds the whole model
_split: {federated: stage2, centralized: stage2, isolated: stage2, vertical: none}
splitfed: v1 # v1: a server half per client, averaged; v2: one half that the clients share in turn
u_shaped: false # keep the classifier, the labels and the loss at the client
quantize: false # send activations and gradients as 8-bit integers

## Clients
setting: federated # centralized pools the clients, isolated trains each alone, vertical has two parties
clients: 3 # how many there are; partition=site ignores this
fraction: 1.0 # the share of clients drawn each round, rounded, and at least one
weighting: size # average the clients by their training scans before oversampling, or equally
withhold: [] # inputs that some clients lack, as in [image=A|B,table=C]

## Training
rounds: 80 # the most rounds to run
local_epochs: 1 # passes over a client's data in a round
batch_size: 32 # samples in a step; a last batch of one joins the one before
optimizer: adam # from torch.optim, and fresh each round
momentum: 0.0 # of sgd
lr: ${_lr.${optimizer}.network} # the learning rate; sgd and backbone=mlp bring higher ones
table_lr: ${_lr.${optimizer}.table_branch} # the table branch's own rate; null means lr
_lr: # where those two come from, unless you set them; table_only is for backbone=mlp
  adam: {network: 1e-4, table_branch: null, table_only: 1e-3}
  adamw: ${.adam}
  sgd: {network: 0.01, table_branch: 0.05, table_only: 0.05}
schedule: constant # the rate's curve over the rounds, which peaks at lr and is set once a round
weight_decay: 1e-4 # only adamw decouples it from the gradient
clip: 1.0 # the largest gradient norm, on each side of the cut; null turns clipping off
select: loss # the validation measure that picks the best round and the best configuration
patience: 10 # rounds without a better value of it; null turns early stopping off
search: false # leave the test people aside until `fedad test`

## Threshold and recalibration
threshold: null # of two classes: youden, or a probability; null predicts the likeliest class
target_sensitivity: null # instead of threshold: the highest one that reaches this, such as 0.9
recalibrate: false # Platt scaling of the probabilities

## Differential privacy
privacy: # see docs/privacy.md
  epsilon: null # the budget for all that leaves a site in one run; null turns it off
  delta: 1e-5 # the chance that the guarantee fails; keep it well below 1 / people
  clip: 1.0 # the bound on one person's gradient norm
  sample_rate: 1.0 # each person's chance of being in a step; an epoch has 1 / this steps
  trunk_scale: 0.03 # shrinks a fine-tuned network's gradients, and their noise, beside the head's

## Splitting people
seed: 0 # fixes the split, the clients and the training
fold: null # the test fold of a cross-validation, from 0; null holds out 20 % of the people
folds: 5 # how many folds there are
roles_from: null # an earlier run's folder: people keep the roles that they had there
test_site: null # a site that is the whole test set, and trains nothing

## Hardware and folders
device: auto # a run uses one
precision: auto # auto is bf16 where the hardware has it, fp16 on a T4, and else fp32
output_dir: runs # where run folders go
cache_dir: ${oc.env:FEDAD_CACHE,null} # for decoded images; null is $FEDAD_CACHE, or the user's cache

# The features of experiment=probe. Early stages suit brains; a source of other images has its own.
_probe:
  name: resnet18
  networks: [resnet18]
  reads_table: false
  pool: [stem, stage1, stage2]
  mirror: ${shows_left_and_right:${view}}
