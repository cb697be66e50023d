"""The TVM back end: the Relax VM, for an IRModule, an ONNX model or a PyTorch model."""
