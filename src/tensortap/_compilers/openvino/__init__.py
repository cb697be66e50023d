"""OpenVINO, a closed compiler for ONNX models."""
