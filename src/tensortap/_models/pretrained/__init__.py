"""The models and tokenizers of transformers, loaded by that library."""
