"""An ONNX model as the source of a compilation. Needs neither torch nor ONNX Runtime."""
