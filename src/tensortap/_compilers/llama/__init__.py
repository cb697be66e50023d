"""The format GGUF and its back end. A file holds no graph: llama.cpp says what it computes."""
