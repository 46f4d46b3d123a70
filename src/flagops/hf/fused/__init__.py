"""Llama-shaped models with every layer on registry ops, and a decode step as one replay."""
