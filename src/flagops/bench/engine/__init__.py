"""`bench --model`: whole vLLM engines, with and without flagops."""
