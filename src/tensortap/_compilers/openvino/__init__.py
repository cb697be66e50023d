"""OpenVINO, a closed compiler for ONNX models and for its own IR."""
