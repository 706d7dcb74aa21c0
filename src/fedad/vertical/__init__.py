"""`setting=vertical`: the same people at two parties. See docs/vertical.md.

The `Clinic` is the run's one site. It has the table and the labels, and asks the `ImagingCentre`
for the image branch's outputs. Each keeps its own weights, as client state.
"""
