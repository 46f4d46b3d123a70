"""Queries against paged keys: what attention and the eviction scores share."""

LARGEST_HEAD = 512
