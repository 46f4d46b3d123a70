"""Results as text, Markdown, plots and an HTML page."""
