"""A PyTorch model as a source: what every back end that starts from one shares."""
