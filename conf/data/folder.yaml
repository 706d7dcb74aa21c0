# A folder of images for each class, in data.root.
defaults:
  - _base

name: folder
pattern: null # a regular expression whose group is the person, for names that fedad does not know
one_file_per_person: false # you state that each file is another person
