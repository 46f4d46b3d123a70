"""Plans an op's launches once per signature, and runs them on its tensors' device."""
