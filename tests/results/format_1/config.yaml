data:
  name: table
  root: null
  table: people.csv
  columns:
    image: null
    label: label
    subject: subject
    site: site
  features:
  - x
  - sex
  categorical: []
  missing: []
  classes: null
  people: null
  visits: null
  description: null
  groups: null
  within_days: null
  site_by: null
  min_age: null
  pattern: null
  one_file_per_person: null
preprocess:
  slices: 1
  spacing: 4.0
  position: 0.0
  centre: brain
  field_of_view: null
  slicer: anatomical
  intensity: percentile
  register: false
  orientation: null
view: axial
image_size: 224
augment:
  enabled: true
  flip: 0.5
  rotate: 10.0
  shift: 0.05
  zoom: 0.05
  noise: 0.01
oversample: true
backbone:
  name: mlp
  networks: []
  weights: imagenet
  freeze: auto
  pool:
  - stage4
  both_polarities: false
  standardize: false
  dropout: 0.5
  reads_table: true
  table:
    pieces: 1
    hidden:
    - 3
    batch_norm: false
    dropout: 0.0
    clip: 3.0
  fusion: concat
  embedding: 10
split: none
splitfed: v1
u_shaped: false
quantize: false
setting: federated
partition:
  name: iid
  alpha: null
  equal_sizes: null
clients: 2
fraction: 1.0
agg:
  name: fedavg
weighting: size
rounds: 2
local_epochs: 1
batch_size: 32
optimizer: adam
lr: 0.001
table_lr: null
schedule: constant
weight_decay: 0.0001
clip: 1.0
patience: 10
seed: 0
fold: null
device: auto
precision: auto
output_dir: runs
cache_dir: null
