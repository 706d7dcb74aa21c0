# @package _global_
# MERGE's chest radiographs and clinical table, in data.root.
defaults:
  - _base
  - _self_
  - frozen: covid_cxr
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

# Chosen on validation data: see docs/merge.md.
backbone:
  both_polarities: true # some hospitals store negatives
  table:
    pieces: 6
    dropout: 0.3
  fusion: sum
_table_recipe: false
image_size: 256
oversample: false
split: none
_lr:
  adam: {table_branch: 3e-3, table_only: 3e-3}
  sgd: {network: 0.015, table_branch: 0.5, table_only: 0.5}
patience: 20

# Under experiment=probe: see docs/small-cohorts.md.
_probe:
  name: dinov2_resnet18
  networks: [vit_small_patch14_dinov2.lvd142m, resnet18]
  reads_table: true
  pool: [stage3, stage4]
  mirror: false
