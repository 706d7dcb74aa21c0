# @package _global_
defaults:
  - _base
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
