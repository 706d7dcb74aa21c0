# @package data
root: null # the data set's folder, where image paths start
table: null # a CSV, TSV or Excel file with a row per scan
columns:
  image: image # the image file or DICOM folder; several as in [mri,pet], or null for none
  label: label # the class, the number or the event
  subject: subject # the person's ID
  site: site # read if there is such a column; null ignores it
  role: null # your own split: train, val or test
  time: null # the follow-up, for task=survival
features: [] # the columns that a table branch reads: names, or patterns such as *_thickness
categorical: [] # the features whose numbers are codes rather than amounts
missing: [] # what else stands for a missing feature, besides an empty cell and NA
classes: null # the labels to keep, in order; of two, the second is the positive class
where: [] # the rows to keep, as in [view=AP|PA,age>=60]
relabel: [] # labels to merge or rename, as in [0=normal,0.5|1=impaired]
unlabelled: refuse # what becomes of rows without a label or a time
many_classes: false # classify a label of many numbers; typing task=classification sets it
people: null # the size of the demo cohort, up to 50,000
