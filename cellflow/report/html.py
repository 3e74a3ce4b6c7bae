"""Assembly of a self-contained HTML page. Data is embedded as JSON, never as markup."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from cellflow import __version__

MARK = '<meta name="generator" content="cellflow">'
_WEB_DIRECTORY = Path(__file__).with_name("web")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def to_script_json(value: Any) -> str:
    """Encode `value` as ASCII JSON that cannot close the enclosing script element."""
    return _ENCODER.encode(value).replace("<", "\\u003c")


def write_page(
    file: BinaryIO,
    script_names: Sequence[str],
    data: dict[str, Any],
    inline_scripts: Iterable[tuple[str, str]] = (),
) -> None:
    """Stream a page to `file`. `inline_scripts` are (id, source) pairs that it runs on demand."""
    timestamp = f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    substitutions = {
        "generator": [MARK],
        "style": [_read_asset("style.css")],
        "data": [to_script_json(data | {"version": __version__, "written": timestamp})],
        "inline_scripts": (
            f'<script type="text/plain" id="{name}">{source}</script>\n'
            for name, source in inline_scripts
        ),
        "code": (_read_asset(f"{name}.js") + "\n" for name in ("dom", "canvas", *script_names)),
    }
    # The split alternates between literal text and placeholder names.
    for index, token in enumerate(re.split(r"\$(\w+)", _read_asset("page.html"))):
        file.writelines(map(str.encode, substitutions[token] if index % 2 else [token]))


def _read_asset(name: str) -> str:
    return (_WEB_DIRECTORY / name).read_text(encoding="utf-8")
