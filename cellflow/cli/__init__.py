"""The command line. Each command imports its heavy modules only when it runs."""

import atexit
import gc
import os
from typing import Any

import click

from cellflow import __version__
from cellflow.cli import exporting, monitoring, plugins, pooling, running, training, viewing
from cellflow.errors import CellflowError, RunStoppedError
from cellflow.executors.resources import SINGLE_THREAD_ENVIRONMENT

_EXIT_NOT_STARTED, _EXIT_STOPPED, _EXIT_INTERRUPTED = 2, 3, 130
# Imports and records create many long-lived objects, which the default would rescan too often.
_GC_THRESHOLD = 50_000


class _CommandGroup(click.Group):
    """Converts expected errors to a message and an exit status."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            message, exit_code = "Interrupted. Finished work is kept.", _EXIT_INTERRUPTED
        except RunStoppedError as error:
            message, exit_code = f"Stopped: {error}. Finished work is kept.", _EXIT_STOPPED
        except CellflowError as error:
            message, exit_code = f"Error: {error}", _EXIT_NOT_STARTED
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            message, exit_code = f"Error: {prefix}{error.strerror or error}", _EXIT_NOT_STARTED
        click.echo(message, err=True)
        context.exit(exit_code)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cellflow")
def main() -> None:
    """Turn slides and cell images into a table of cells."""
    # Set before NumPy is imported, which is when its libraries size their thread pools.
    for name, value in SINGLE_THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # the interpreter then exits without traversing those objects


for module in (running, training, monitoring, viewing, exporting, pooling, plugins):
    for command in module.COMMANDS:
        main.add_command(command)
