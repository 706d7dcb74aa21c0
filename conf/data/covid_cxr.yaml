# @package _global_
defaults:
  - _base
  - override /backbone: multi_input
  - override /partition: site

data:
  name: covid_cxr
  columns:
    image: ImageFile
    label: Prognosis
    subject: ImageFile
    site: Hospital
  features:
    - Age
    - Sex
    - PositivityAtAdmission
    - Temp_C
    - DaysFever
    - Cough
    - DifficultyInBreathing
    - WBC
    - RBC
    - CRP
    - Glucose
    - LDH
    - INR
    - PaO2
    - PaCO2
    - pH
    - HighBloodPressure
    - Diabetes
    - Dementia
    - BPCO
    - Cancer
    - ChronicKidneyDisease
    - RespiratoryFailure

# Chosen on validation data: see docs/merge.md. The cohort is small, so the trunk is frozen.
# Whoever unfreezes it gets the usual settings for fine-tuning instead.
backbone:
  freeze: ${if_equal:${backbone.weights},none,auto,stage4}
  pool: ${if_equal:${backbone.freeze},stage4,[stage3],[stage4]}
  standardize: ${if_equal:${backbone.freeze},stage4,true,false}
  both_polarities: true # some hospitals store negatives
  table:
    pieces: 6
    dropout: 0.3
  fusion: sum
image_size: 256
augment:
  enabled: ${if_equal:${backbone.freeze},stage4,false,true}
oversample: false
split: none

# Few plain steps a round keep the largest hospital from drifting away from the others.
optimizer: ${if_equal:${backbone.freeze},stage4,sgd,adam}
batch_size: ${if_equal:${backbone.freeze},stage4,256,32}
# The table learns at 0.5, or 3e-3 with Adam. Where it is the whole model, that rate is lr.
lr: ${if_equal:${backbone.name},mlp,
  ${if_equal:${optimizer},sgd,0.5,3e-3},
  ${if_equal:${optimizer},sgd,0.015,${if_equal:${backbone.freeze},stage4,1e-3,1e-4}}}
table_lr: ${if_equal:${backbone.name},mlp,null,${if_equal:${optimizer},sgd,0.5,3e-3}}
weight_decay: ${if_equal:${backbone.freeze},stage4,3e-3,1e-4}
clip: ${if_equal:${backbone.freeze},stage4,null,1.0}
patience: 20
