"""One report, and its views as text, JSON and HTML."""
