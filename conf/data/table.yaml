# A table that lists images, people and labels, in data.table.
defaults:
  - _base

name: table
