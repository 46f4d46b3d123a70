"""RMS norms, alone and fused with what follows."""
