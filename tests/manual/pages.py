"""Parse the manual's Markdown pages into code blocks, code spans, links and anchors."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])]

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _list_inline_tokens(page, kind):
    return [
        part for token in _parse_tokens(page) for part in token.children or [] if part.type == kind
    ]


def list_code_blocks(page):
    """Return the language and the text of each fenced block."""
    fences = [token for token in _parse_tokens(page) if token.type == "fence"]
    return [(fence.info or _guess_language(fence.content), fence.content) for fence in fences]


def _guess_language(text):
    return "sh" if re.search(r"^(cellflow|napari|pip)\b", text, re.M) else "text"


def split_shell_lines(text):
    return text.replace("\\\n", " ").splitlines()


def list_code_spans(page):
    return [span.content for span in _list_inline_tokens(page, "code_inline")]


def list_links(page):
    sources = [image.attrs["src"] for image in _list_inline_tokens(page, "image")]
    return sources + [link.attrs["href"] for link in _list_inline_tokens(page, "link_open")]


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings."""
    tokens = _parse_tokens(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
