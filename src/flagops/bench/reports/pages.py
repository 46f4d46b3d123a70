"""What the HTML reports share: their templates, which escape all text, and their colours."""

import jinja2

WIN, LOSS, INK = "#1b7f5c", "#c8372d", "#333b45"
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    extensions=["jinja2.ext.do"],
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(WIN=WIN, LOSS=LOSS)
