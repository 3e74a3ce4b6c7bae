"""The `pool` command."""

from pathlib import Path

import click

from cellflow.cli import options
from cellflow.errors import CellflowError


@click.command("pool")
@options.run_directory
@click.option("--by", required=True, metavar="COLUMN", help="A manifest column, such as patient.")
@click.option("--to", type=options.PATH, metavar="FILE", help="A CSV file (default: stdout).")
def pool_results(directory: Path, by: str, to: Path | None) -> None:
    """Combine the counts and scores of the images that share a value in a column."""
    from cellflow.readers import outputs
    from cellflow.store import files
    from cellflow.store.images_table import escape_formula
    from cellflow.store.results import open_run
    from cellflow.tables.pooling import pool_images

    run = open_run(directory)
    table = pool_images(run.images, by)
    for _, row in table[table.iloc[:, 0] == ""].iterrows():
        count = row["images"] + row["failed_images"]
        click.echo(f"'{by}' is blank for {count:,} image(s), which form the first row", err=True)
    table.isetitem(0, table.iloc[:, 0].astype(str).map(escape_formula))
    text = table.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")
    if to is None:
        click.echo(text, nl=False)
        return
    is_foreign = to.exists() and not outputs.is_recorded_output(
        to, outputs.read_output_index(to.parent)
    )
    if is_foreign or run.directory.contains_output(to):
        raise CellflowError(f"--to {to} is not an earlier output of pool; choose another path")
    to.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(to, text)
    outputs.record_outputs([to])
    click.echo(f"wrote {to}")


COMMANDS = [pool_results]
