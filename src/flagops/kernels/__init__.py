"""One op family per file: kernel, launcher and PyTorch reference, with `_cases` beside it."""
