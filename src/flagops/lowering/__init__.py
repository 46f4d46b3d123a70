"""The CPU back end: Triton IR is parsed, rewritten, scheduled, emitted as C, built and run."""
