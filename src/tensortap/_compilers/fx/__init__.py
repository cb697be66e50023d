"""The `fx` back end: the captured graph, run node by node."""
