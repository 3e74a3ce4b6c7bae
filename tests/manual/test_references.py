"""Every page, heading, script, command and option that the manual names exists."""

import re
import shlex
from importlib.metadata import entry_points
from urllib.parse import unquote, urlsplit

import click
import pytest
from manual import pages
from manual.pages import ROOT, every_page

from cellflow.cli import main

PROGRAMS = {
    script.name: script.load()
    for script in entry_points(group="console_scripts")
    if script.name.startswith("cellflow")
}


def parse_command(words, *, complete):
    """Parse with click without running. If not `complete`, required arguments may be missing."""
    command, arguments = PROGRAMS[words[0]], words[1:]
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        _, command, arguments = command.resolve_command(click.Context(command), arguments)
    if complete and "--help" not in arguments:
        command.make_context(words[0], arguments)
    else:
        command.make_parser(click.Context(command)).parse_args([*arguments, "VALUE"])


def check_line(line, *, complete):
    if line.partition(" ")[0] in PROGRAMS:
        words = shlex.split(re.split(r" [|>&;]", line)[0], comments=True)
        parse_command([word.strip("[]") for word in words], complete=complete)
    elif match := re.match(r"(?:pytest|python) ([\w.-]+/\S+)", line):
        assert (ROOT / match[1]).exists(), line


@every_page
def test_commands_parse(page):
    for language, text in pages.list_code_blocks(page):
        for line in pages.split_shell_lines(text) if language == "sh" else []:
            check_line(line, complete=True)
    for span in pages.list_code_spans(page):
        abridged = span.partition(" ")[0] in main.commands and " --" in span
        check_line(f"cellflow {span}" if abridged else span, complete=False)


@pytest.mark.parametrize(
    ("line", "complete"),
    [
        ("cellflow rnu", False),
        ("cellflow run --outt results", False),
        ("cellflow plugins new NAME [--knid KIND]", False),
        ("cellflow run slides/", True),
        ("cellflow export results --format cvs --to a", True),
    ],
)
def test_invalid_command_is_detected(line, complete):
    with pytest.raises(click.UsageError):
        check_line(line, complete=complete)


@every_page
def test_links_resolve(page):
    for link in map(urlsplit, pages.list_links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or unquote(link.fragment) in pages.list_anchors(target), (
                link.geturl()
            )


def test_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in pages.list_links(ROOT / "README.md")}
    assert not set(pages.PAGES[1:]) - linked
