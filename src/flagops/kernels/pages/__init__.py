"""Queries against paged keys: what attention and the eviction scores share."""

LARGEST_HEAD = 512
LARGEST_HEAD_ANYWHERE = 256  # beyond it, some tiles do not fit a GPU's registers
