"""Creates the first release's tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.bulk_insert(op.create_table("head", sa.Column("sequence", sa.BigInteger, nullable=False)), [{"sequence": 0}])
    op.create_table(
        "schemas",
        sa.Column("id", sa.Integer),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("report", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_schemas"),
        sa.UniqueConstraint("digest", name="uq_schemas_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "links",
        sa.Column("schema_id", sa.Integer, sa.ForeignKey("schemas.id", name="fk_links_schema_id", ondelete="CASCADE")),
        sa.Column("position", sa.Integer),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("subject", sa.String(255), nullable=False, index=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("is_declared", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("schema_id", "position", name="pk_links"),
    )
    op.create_table(
        "versions",
        sa.Column("subject", sa.String(255)),
        sa.Column("version", sa.Integer),
        sa.Column("schema_id", sa.Integer, nullable=False, index=True),
        sa.Column("is_deleted", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("subject", "version", name="pk_versions"),
        sa.ForeignKeyConstraint(["schema_id"], ["schemas.id"], name="fk_versions_schema_id"),
    )
    op.create_table(
        "bindings",
        sa.Column("subject", sa.String(255)),
        sa.Column("selector", sa.String(64)),
        sa.Column("version", sa.Integer),
        sa.Column("sequence", sa.BigInteger, nullable=False, index=True),
        sa.PrimaryKeyConstraint("subject", "selector", name="pk_bindings"),
    )
    op.create_table(
        "settings",
        sa.Column("subject", sa.String(255)),
        sa.Column("name", sa.String(32)),
        sa.Column("value", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("subject", "name", name="pk_settings"),
    )
    op.create_table(
        "snapshots",
        sa.Column("plan_key", sa.String(64)),
        sa.Column("schema_id", sa.Integer, nullable=False, index=True),
        sa.Column("edition", sa.String(16), nullable=False, index=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("plan_key", name="pk_snapshots"),
        sa.ForeignKeyConstraint(["schema_id"], ["schemas.id"], name="fk_snapshots_schema_id", ondelete="CASCADE"),
    )
    op.create_table(
        "decoders",
        sa.Column("connection", sa.String(32)),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger),
        sa.Column("pending", sa.Integer, nullable=False),
        sa.Column("seen", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("connection", name="pk_decoders"),
    )
    op.create_table(
        "holdings",
        sa.Column("connection", sa.String(32)),
        sa.Column("digest", sa.String(64)),
        sa.PrimaryKeyConstraint("connection", "digest", name="pk_holdings"),
        sa.ForeignKeyConstraint(
            ["connection"], ["decoders.connection"], name="fk_holdings_connection", ondelete="CASCADE"
        ),
    )
