"""vLLM's layers that keep a state, on the `recurrent` ops. docs/vllm.md describes it."""
