"""Source models, a folder for each format: their operations, reference and fragments."""
