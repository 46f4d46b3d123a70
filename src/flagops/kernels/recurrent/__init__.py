"""Layers that keep a state for each sequence: convolutions, delta nets and state spaces."""
