# @package data
root: null
table: null
columns:
  image: image
  label: label
  subject: subject
  site: null
features: []
classes: null
people: null
