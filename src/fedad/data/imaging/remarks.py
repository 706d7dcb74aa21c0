"""What decoding can have to say about an image. The decoder adds the files' names."""

COLOUR = (
    "Colour was converted to grey, which blends any images stacked as channels "
    "(preprocess.colour=true keeps them apart)"
)
MIRRORED = (
    "Left and right may be swapped, since the header's qform and sform disagree on them "
    "(the sform was used)"
)
POOR_REGISTRATION = "Poor registration"
NOT_FINITE = "NaN or infinite values were treated as background"
PADDING = "Padding outside the scanned area was treated as background"
UNEVEN = "Slices with a changing step were interpolated to an even one"
BAD_CURVE = (
    "The header's display curve or window is invalid or hides the image, and was not applied"
)

# These change what a result means.
IMPORTANT = (COLOUR, MIRRORED, POOR_REGISTRATION)
