"""Creates the database's tables, and keeps releases from using a schema that is not theirs."""

from functools import cache
from importlib import resources

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from fedval_core.errors import FedvalError
from server.database import Database, open_database
from server.errors import UnavailableError
from server.settings import Settings


def alembic_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    location = str(resources.files("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config


@cache
def revisions() -> list[str]:
    """Those that this release knows, newest first."""
    scripts = ScriptDirectory.from_config(alembic_config())
    return [script.revision for script in scripts.walk_revisions()]


def revision(database: Database) -> str | None:
    """None for an empty database."""
    try:
        with database.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
    except UnavailableError as error:
        cause = str(error.__cause__).partition("\n")[0]
        raise UnavailableError(f"{database.engine.url!r} cannot be opened: {cause}") from None
    if found and found not in revisions():
        raise FedvalError(
            f"The database has schema {found}, from a later release. Upgrade fedval here."
        )
    return found


def migrate(database: Database, target: str = "head") -> None:
    """All or nothing, and safe when several processes start at once."""
    revision(database)
    with database.write() as session:
        command.upgrade(alembic_config(session.connection()), target)


def ready_database(settings: Settings) -> Database:
    """Open the database. An empty one is set up; an older one is never upgraded unasked."""
    database = open_database(settings)
    found = revision(database)
    if found is None:
        migrate(database)
    elif found != revisions()[0]:
        raise FedvalError(
            f"The database has schema {found}, from an earlier release. Stop its servers "
            "and workers, then run 'fedval server migrate'."
        )
    return database
