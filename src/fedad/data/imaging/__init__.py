"""From one image file to the array that a network sees."""
