"""The inputs of a model: read from files, fitted to the model, or generated."""
