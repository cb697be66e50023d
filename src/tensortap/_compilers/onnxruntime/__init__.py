"""ONNX Runtime, observed on the graph that its own optimizers produce."""
