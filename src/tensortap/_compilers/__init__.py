"""A folder for each compiler, and `dynamo` for what those behind `torch.compile` share."""
