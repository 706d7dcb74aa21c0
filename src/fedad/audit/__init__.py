"""What a cut costs and exposes, and what a careless split would have scored."""

DECODER_STEPS = 400
