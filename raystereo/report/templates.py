"""Renders self-contained HTML pages from Jinja templates, with user-supplied text escaped."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from raystereo.analysis import effect_text
from raystereo.formatting import format_duration, format_percent
from raystereo.storage.files import atomic_write
from raystereo.storage.paths import StoragePath
from raystereo.version import __version__

PAGE_PATTERN = rb"\s*<!doctype html>.{0,1000}?<title>[^<]*: raystereo</title>"  # matches a page of any release


def _encode_data_uri(content: bytes, media_subtype: str = "svg+xml") -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(content).decode()}"


def write_page(path: StoragePath, template_name: str, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader("raystereo.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "uri": _encode_data_uri,
        "percent": format_percent,
        "change": effect_text.format_change,
        "duration": format_duration,
    }
    html = environment.get_template(template_name).render(version=__version__, **context)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")
