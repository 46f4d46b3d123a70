"""Reading the files that users write, and writing files without ever leaving half of one."""

from flagops.files._fields import Field
from flagops.files._reading import (
    PathLike,
    expanded,
    json_lines,
    lines,
    parsed_json,
    read_json,
    read_text,
)
from flagops.files._writing import replacing, writable, write_text
from flagops.files._yaml import YAML_BYTES, read_yaml

__all__ = [
    "YAML_BYTES",
    "Field",
    "PathLike",
    "expanded",
    "json_lines",
    "lines",
    "parsed_json",
    "read_json",
    "read_text",
    "read_yaml",
    "replacing",
    "writable",
    "write_text",
]
