# @package backbone
networks: [] # timm models; the features of several are joined
weights: imagenet # imagenet (timm's pretrained weights), none or a .safetensors file
freeze: auto # the last frozen stage; auto is the stem of a pretrained network, else none
lora: null # a rank: train only low-rank adapters and the head
pool: [stage4] # the stages whose averaged features reach the classifier
grid: 1 # average them over this many cells a side, which keeps where a feature is
mirror: false # features that are the same for an image and its mirror image
both_polarities: false # features that are the same for an image and its negative
standardize: false # scale frozen features by their training mean and deviation
dropout: 0.5 # before the image classifier
reads_table: false # add a branch that reads data.features
table:
  pieces: 1 # linear pieces per value, so that each part of its range gets weights of its own
  hidden: [50, 50] # the widths of the table branch's hidden layers
  batch_norm: false # in those layers
  dropout: 0.0 # in those layers
  clip: 3.0 # the bound on a scaled feature, in standard deviations
fusion: concat # concat: join two embeddings; sum: add two predictions
embedding: 10 # values per branch under fusion=concat
