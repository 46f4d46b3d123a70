"""Policies score tokens; high scores survive."""
