"""What tensortap costs, as ratios to the plain compiler. Run with `make bench`."""
