"""Linear layers and experts in vLLM on a CPU: plain, quantised at load, or from a checkpoint."""
