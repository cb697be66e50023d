"""PyTorch models, which reach the runtime through `torch.onnx.export`."""
