"""Finds out what a model does, from its settings and from a few calls on a dozen tokens.

A model can be served if its tokens meet only in plain causal attention, through transformers'
attention interface, and in recurrent layers that `mixers` knows. It can be shifted if it has none
of those, and positions enter only as a rotation of queries and keys.
"""
