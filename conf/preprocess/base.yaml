slices: 1
intensity: percentile
