# Later entries win, so a backbone, a data source, a method or a preset can bring its own defaults.
# A key that starts with _ is no setting, but a table that settings look their values up in.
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

task: classification # or regression, or survival
horizon: null # of survival: the time by which risk is stated; null is about the median event's
view: axial # or several planes, as in [axial,coronal]
image_size: 224
oversample: ${_oversample.${task}} # repeat each client's rarer classes until all are equally common
_oversample: {classification: true, regression: false, survival: false}
augment:
  enabled: true
  flip: 0.5 # chance of a mirror image
  rotate: 10 # degrees, either way
  shift: 0.05 # share of the side
  zoom: 0.05
  noise: 0.01 # standard deviation, on intensities from 0 to 1

split: ${_split.${setting}} # the client's last stage
_split: {federated: stage2, centralized: stage2, isolated: stage2, vertical: none}
splitfed: v1 # v1: a server half per client, averaged; v2: one half that the clients share in turn
u_shaped: false # keep the classifier, the labels and the loss at the client
quantize: false # send activations and gradients as 8-bit integers

setting: federated # or centralized, isolated, vertical
clients: 3
fraction: 1.0
weighting: size
withhold: [] # inputs that some clients lack, as in [image=A|B,table=C]

rounds: 80
local_epochs: 1
batch_size: 32
optimizer: adam
momentum: 0.0 # of sgd
lr: ${_lr.${optimizer}.network}
table_lr: ${_lr.${optimizer}.table_branch} # the table branch's own rate; null means lr
_lr: # where those two come from, unless you set them; table_only is for backbone=mlp
  adam: {network: 1e-4, table_branch: null, table_only: 1e-3}
  adamw: ${.adam}
  sgd: {network: 0.01, table_branch: 0.05, table_only: 0.05}
schedule: constant
weight_decay: 1e-4
clip: 1.0 # each side of the cut clips its own gradient norm; null turns it off
select: loss # the validation measure that picks the best round and the best configuration
patience: 10 # rounds without a better value of it; null turns early stopping off
search: false # leave the test people aside until `fedad test`

# Fitted to the validation people, and stored with the model.
threshold: null # of two classes: youden, or a probability; null predicts the likeliest class
target_sensitivity: null # instead of threshold: the highest one that reaches this, such as 0.9
recalibrate: false # Platt scaling of the probabilities

privacy: # differential privacy for each person: see docs/privacy.md
  epsilon: null # the budget for all that leaves a site in one run; null turns it off
  delta: 1e-5
  clip: 1.0 # the bound on one person's gradient norm
  sample_rate: 1.0 # each person's chance of being in a step; a local epoch has 1 / this steps
  trunk_scale: 0.03 # shrinks a fine-tuned network's gradients, and their noise, beside the head's

seed: 0
fold: null # the test fold of a cross-validation, from 0
folds: 5
roles_from: null # an earlier run's folder: people keep the roles that they had there
test_site: null # a site that is the whole test set, and trains nothing

device: auto
precision: auto
output_dir: runs
cache_dir: ${oc.env:FEDAD_CACHE,null} # null means the user's cache folder

# The features of experiment=probe. Early stages suit brains; a source of other images has its own.
_probe:
  name: resnet18
  networks: [resnet18]
  reads_table: false
  pool: [stem, stage1, stage2]
  mirror: true
