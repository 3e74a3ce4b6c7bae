"""Read hand-written TOML files, such as pipeline and cluster files."""

import contextlib
import re
import tomllib
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError

MAX_TOML_BYTES = 1 << 20
_TO_ASCII_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
_SYNTAX_HINT = "write key = value, with text in quotation marks and decimals with a point"


def read_toml(path: Path) -> dict[str, Any]:
    """Parse `path`, and normalise the keys of the top two levels to lower case with `_`."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise CellflowError(f"{path} is over the limit of 1 MiB for a TOML file")
        text = path.read_text("utf-8-sig").replace("\u00a0", " ")
    except OSError as error:
        raise CellflowError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CellflowError(f"{path} is not UTF-8 text; save it as plain text in UTF-8") from None
    document = _normalize_keys(path, _parse_toml(path, text))
    return {k: _normalize_keys(path, v) if isinstance(v, dict) else v for k, v in document.items()}


def _parse_toml(path: Path, text: str) -> dict[str, Any]:
    """Parse `text`. If it is invalid, retry with typographic quotes replaced by ASCII ones."""
    try:
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        return tomllib.loads(text.translate(_TO_ASCII_QUOTES))
    except (ValueError, RecursionError) as error:
        position = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1] if position else text.rstrip().split("\n")[-1]
        hint = "put a \\ within single quotation marks" if "\\" in line else _SYNTAX_HINT
        raise CellflowError(
            f"{path} is not valid TOML: {error}, in: {line.strip()[:80]}; {hint}"
        ) from None


def _normalize_keys(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    normalized = {}
    for key, value in table.items():
        # Table names are stage names, which may contain hyphens.
        name = key.lower() if isinstance(value, dict) else key.lower().replace("-", "_")
        if name in normalized:
            raise CellflowError(f"{path} defines '{name}' twice; keep one")
        normalized[name] = value
    return normalized
