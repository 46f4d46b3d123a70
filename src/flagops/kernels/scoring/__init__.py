"""The scores by which eviction ranks tokens."""
