"""Runs the Jinja templates that put a dialogue into a model's prompt."""

import json
from datetime import date
from typing import Any, NoReturn

_TODAY = date(2025, 1, 1)  # some templates print the date, and the output must not depend on it


def compile_template(template: str) -> Any:
    """In Jinja's sandbox, with the settings and the functions that transformers gives a chat template."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    return jinja.from_string(template, {"raise_exception": raise_exception, "strftime_now": _TODAY.strftime})
