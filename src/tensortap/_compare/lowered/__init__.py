"""An ONNX model against its quantized or half-precision copy."""
