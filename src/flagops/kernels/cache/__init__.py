"""Writing, copying and converting paged caches."""
