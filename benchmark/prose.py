"""English that comes with Python, for perplexities."""

import re
from pydoc_data.topics import topics


def prose():
    """The paragraphs of Python's reference that are not code, tables or titles, each once."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    plain = (p for p in paragraphs if len(p) > 200 and not re.search(r"^[ +|*]", p, re.MULTILINE))
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in plain))
