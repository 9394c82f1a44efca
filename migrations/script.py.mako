"""${message}"""

import sqlalchemy as sa
from alembic import op
${imports if imports else ""}
revision = ${repr(up_revision)}
down_revision = ${repr(down_revision)}


# There is no downgrade: going back means restoring the backup made before the upgrade.
# On SQLite a batch operation rebuilds its table and loses the triggers, so create those again.
def upgrade() -> None:
    ${upgrades if upgrades else "pass"}
