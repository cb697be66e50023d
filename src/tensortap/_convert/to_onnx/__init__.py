"""The conversion of a PyTorch model to ONNX, by `torch.onnx.export`."""
