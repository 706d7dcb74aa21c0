"""From a researcher's files to a checked manifest, cached arrays and a split by person."""
