"""What eviction policies and quantised weights cost in quality."""
