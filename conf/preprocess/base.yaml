slices: 1 # per scan, pooled into one prediction
spacing: 4 # mm between slices
position: 0 # mm from the centre to the middle slice, towards the top, the front or the right
centre: brain # grid takes the middle of the stored volume, for scans that are not of a head
field_of_view: null # a slice's side in mm; null shows all of the scan
slicer: anatomical # med2image cuts along an array axis, as Mantegazine et al. did
intensity: percentile # 0 and 1 are each image's 0.5th and 99.5th percentiles, or its extremes
window: null # for CT, in place of intensity: brain, soft_tissue, lung, bone or [level,width]
raw: false # true keeps padding, and ignores a radiograph's display curve
invert_negatives: false # invert a chest radiograph whose mediastinum is darker than its lungs
colour: false # keep red, green and blue, in place of blending them to grey
register: false # N4 bias correction, then affine and non-linear registration to MNI space
orientation: null # where the array axes point, such as LAS, for volumes whose header does not say
