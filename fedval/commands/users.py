"""fedval users"""

import getpass
from typing import TYPE_CHECKING

import click

from fedval.listing import print_table

if TYPE_CHECKING:
    from server.database import Database


def _database() -> "Database":
    from server.settings import load_settings
    from server.upgrades import ready_database

    return ready_database(load_settings())


def _operator() -> str:
    return f"console:{getpass.getuser()}"


@click.group()
def command() -> None:
    """Manage the coordinator's accounts and tokens. Run this where the server runs."""


@command.command()
@click.argument("name")
@click.option("--role", required=True, help="administrator, analyst, approver or auditor.")
def add(name: str, role: str) -> None:
    """Add an account."""
    from server import accounts

    with _database().write() as session:
        accounts.add_user(session, name, role, actor=_operator())
    click.echo(f"Added {name} as {role}.")


@command.command()
@click.argument("name")
@click.option("--label", default="", help="What the token is for.")
def token(name: str, label: str) -> None:
    """Print a new API token, for FEDVAL_TOKEN. It is shown only once."""
    from server import accounts

    with _database().write() as session:
        issued = accounts.issue_token(session, name, actor=_operator(), label=label)
    click.echo(issued)


@command.command("list")
def list_() -> None:
    """List the accounts."""
    from server import accounts

    with _database().read() as session:
        print_table(["user", "role"], accounts.list_users(session), empty="There are no users.")
