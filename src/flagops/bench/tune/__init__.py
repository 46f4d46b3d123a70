"""`flagops tune`: the search for tiles, and the config file that holds the result."""
