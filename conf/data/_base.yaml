# @package data
root: null
table: null
columns:
  image: image
  label: label
  subject: subject
  site: site # read if there is such a column; null ignores it
features: []
categorical: [] # the features whose numbers are codes rather than amounts
missing: [] # what else stands for a missing feature, besides an empty cell and NA
classes: null # the labels to keep, in order; of two, the second is the positive class
people: null
