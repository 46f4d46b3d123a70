"""The prompts that the engines get: a user's file, or short ones of our own."""

from __future__ import annotations

import re
from pathlib import Path

from flagops.files import Field, json_lines, lines, parsed_json, read_text

_TOPICS = "rivers bread comets chess glass wolves maps rain".split()
BUILT_IN = [f"Fact {i // 8 + 1} about {_TOPICS[i % 8]} is that" for i in range(32)]
_KEYS = ("prompt", "text")
_MOST = 10_000


def _prompt(line: Field) -> str:
    if isinstance(line.value, dict):
        fields = {key.strip().lower(): field for key, field in line.entries().items()}
        if not (key := next((key for key in _KEYS if key in fields), None)):
            got = ", ".join(fields) or "no keys"
            line.fail(f"expected the key {' or '.join(map(repr, _KEYS))}, got {got}")
        line = fields[key]
    if not line.of(str).strip():
        line.fail("expected a prompt, got no text")
    return line.value


def read(path: Path) -> list[str]:
    """One on each line that is not blank, as it stands or in JSON; or a JSON file's list."""
    text, file = read_text(path), Field(None, str(path))
    start = found[0] if (found := re.search(r"\S.?", text)) else ""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or start == '{"'
    if is_json and start.startswith("["):
        if (listed := parsed_json(path, text)).count() > _MOST:
            file.fail(f"expected at most {_MOST:,} prompts, got {listed.count():,}")
        prompts = list(map(_prompt, listed.items()))
    elif is_json:
        prompts = list(map(_prompt, json_lines(path, lines(path, text, _MOST))))
    else:
        prompts = list(lines(path, text, _MOST).values())
    if not prompts:
        file.fail(f"expected 1 to {_MOST:,} prompts, one on each line, got 0")
    return prompts
