"""Render the HTML templates, with autoescaping."""

from typing import Any

import jinja2

from .._utils.formatting import format_count, format_interval, format_list, format_percent, format_signed

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    format_percent=format_percent,
    format_interval=format_interval,
    format_count=format_count,
    format_signed=format_signed,
    format_list=format_list,
    format_thousands="{:,.0f}".format,
)


def render_template(template_name: str, **context: Any) -> str:
    return _ENVIRONMENT.get_template(template_name).render(**context)
