"""All that knows vLLM. It imports vLLM only inside functions, so it loads without it."""
