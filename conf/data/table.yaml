defaults:
  - _base

name: table
