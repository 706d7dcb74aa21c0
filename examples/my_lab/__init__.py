"""What a lab might add to fedad, in a package of its own."""
