"""What an engine needs on a CPU alone."""
