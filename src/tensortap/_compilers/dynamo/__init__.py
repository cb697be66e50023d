"""What the back ends behind `torch.compile` share."""
