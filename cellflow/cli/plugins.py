"""The `plugins` commands: list, describe, new and check."""

import json
from collections.abc import Sequence
from typing import Any, get_args

import click

from cellflow.cli import options
from cellflow.errors import CellflowError
from cellflow.hooks import Kind

_KINDS = click.Choice(get_args(Kind))
_stage_options = options.combine_decorators(
    click.argument("name"),
    click.option("--kind", type=_KINDS, help="Needed only if two kinds share the name."),
    click.option(
        "--set", "settings", multiple=True, metavar="STAGE.KEY=VALUE", help="Set a parameter."
    ),
)


class _PluginsGroup(click.Group):
    """A group in which `plugins NAME` is short for `plugins describe NAME`."""

    def resolve_command(self, context: click.Context, arguments: list[str]) -> Any:
        implied = [] if arguments[0] in self.commands else ["describe"]
        return super().resolve_command(context, [*implied, *arguments])


@click.group(
    "plugins", cls=_PluginsGroup, invoke_without_command=True, subcommand_metavar="[NAME | COMMAND]"
)
@click.pass_context
def plugins_group(context: click.Context) -> None:
    """List or describe the installed stages, or create and check a new one."""
    if context.invoked_subcommand is None:
        context.invoke(list_command)


@plugins_group.command("list")
@options.as_json
def list_command(as_json: bool) -> None:
    """List the installed stages and their packages."""
    from cellflow.plugins import registry

    registry.refresh_entries()
    entries = registry.list_entries() + ([] if as_json else registry.list_entries("pipeline"))
    rows = sorted((entry.offer.kind, entry.offer.name, entry.package) for entry in entries)
    if as_json:
        click.echo(json.dumps([{"name": n, "kind": k, "package": p} for k, n, p in rows]))
    else:
        click.echo("\n".join(f"{kind:11} {name:26} {package}" for kind, name, package in rows))
    conflicts = filter(None, (registry.find_name_conflict(kind, name) for kind, name, _ in rows))
    for message in *registry.get_load_errors(), *dict.fromkeys(conflicts):
        click.echo(message, err=True)


@plugins_group.command("describe")
@_stage_options
@options.as_json
def describe_command(name: str, kind: Kind | None, settings: Sequence[str], as_json: bool) -> None:
    """Show a stage's parameters and columns."""
    from cellflow.cli.stage_description import describe_stage, format_description
    from cellflow.plugins import registry

    description = describe_stage(registry.find_stage(kind, name), _parse_parameters(name, settings))
    click.echo(json.dumps(description) if as_json else format_description(description))


@plugins_group.command("new")
@click.argument("name")
@click.option("--kind", type=_KINDS, default="extractor", show_default=True)
def new_command(name: str, kind: Kind) -> None:
    """Write a package with a working stage and its test into the directory NAME."""
    from cellflow.plugins.scaffold import create_plugin

    directory = create_plugin(name, kind=kind)
    click.echo(f"Wrote the {kind} '{name.lower()}' in {directory}/. Next:")
    click.echo(f"  pip install -e ./{directory}\n  cellflow plugins check {name.lower()}")


@plugins_group.command("check")
@_stage_options
@click.option("--example", type=click.Path(exists=True), help="An image file to use as input.")
@click.option("--mpp", type=float, metavar="UM", help="The example's micrometres per pixel.")
def check_command(
    name: str, kind: Kind | None, settings: Sequence[str], example: str | None, mpp: float | None
) -> None:
    """Check a stage against the plugin contract. The exit status is 1 if a check fails."""
    from cellflow.testing import collect_checks

    parameters = _parse_parameters(name, settings)
    failed = False
    for check in collect_checks(name, kind=kind, parameters=parameters, example=example, mpp=mpp):
        result = check.run()
        failed |= result.status == "failed"
        click.echo(f"{result.status:8} {result.check:17} {result.detail}".rstrip())
    click.get_current_context().exit(int(failed))


def _parse_parameters(name: str, settings: Sequence[str]) -> dict[str, Any]:
    from cellflow.pipeline.parameters import parse_settings

    by_stage = parse_settings(settings)
    if others := sorted(by_stage.keys() - {name.lower()}):
        raise CellflowError(f"--set names the stage '{others[0]}', expected '{name}'")
    return by_stage.get(name.lower(), {})


COMMANDS = [plugins_group]
