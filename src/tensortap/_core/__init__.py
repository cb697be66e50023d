"""Records, protocols and errors that everything else builds on. Imports no framework."""
