"""OpenVINO's own format of models, the IR."""
