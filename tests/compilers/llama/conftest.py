import importlib.util

# llama-cpp-python is built from source, so the quick tests do without it.
collect_ignore_glob = [] if importlib.util.find_spec("llama_cpp") else ["test_*.py"]
