"""From measurements to a verdict: judge, locate, narrow, work around, reproduce."""
