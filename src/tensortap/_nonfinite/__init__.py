"""Finding where a NaN or an infinity is born, for a check and for a watch."""
