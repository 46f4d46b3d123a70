"""`PagedCache`: a batch's rows in a `KVCache`, and how a model's calls add to them."""
