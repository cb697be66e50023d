"""Running Python a second time, such that the program around it cannot tell."""
