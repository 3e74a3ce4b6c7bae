"""The `view` command."""

import signal
import socket
from contextlib import suppress
from pathlib import Path

import click

from cellflow.cli import options


@click.command("view")
@options.run_directory
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1 (default: a free one).",
)
def view_run(directory: Path, port: int) -> None:
    """Browse a run's slides and cells, correct classes and retrain, in a web browser.

    The first line of output is the URL. It holds a token that gives access to the run.
    """
    from cellflow.viewer.server import Viewer

    viewer = Viewer(directory, port)
    # uvicorn raises a signal again after its shutdown, and SIGTERM would then skip `close`.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), viewer.session.directory.inherit_permissions():
        click.echo(viewer.url)
        tunnel = f"ssh -N -L {viewer.port}:127.0.0.1:{viewer.port} {socket.gethostname()}"
        click.echo(f"From another computer, first run: {tunnel}\nPress Ctrl-C to stop.", err=True)
        viewer.serve_requests()
    if viewer.session.is_writable and viewer.session.applier.is_pending:
        click.echo("Applying your labels to the results.", err=True)
    viewer.session.close()
    if notice := viewer.session.applier.notice:
        click.echo(notice, err=True)


COMMANDS = [view_run]
