"""Accuracy checks, timing, tuning and reports for the registry's ops."""
