"""The simulator's training on separate machines, over NVIDIA FLARE.

`site` and `coordinator` are the two ends of a job, and exchange nothing but `messages`. Only
`engine`, `provision`, `submit` and `trial` need FLARE itself.
"""
