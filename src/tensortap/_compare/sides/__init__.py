"""A model of each format, as one side of a comparison."""
