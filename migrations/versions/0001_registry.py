"""Subjects, schemas, versions and snapshots."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "subjects",
        sa.Column("id", sa.Integer),
        sa.Column("name", sa.String(255), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_subjects"),
        sa.UniqueConstraint("name", name="uq_subjects_name"),
    )
    op.create_table(
        "schemas",
        sa.Column("id", sa.Integer),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_schemas"),
        sa.UniqueConstraint("digest", name="uq_schemas_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "versions",
        sa.Column("sequence", sa.Integer),
        sa.Column(
            "subject_id", sa.Integer, sa.ForeignKey("subjects.id", name="fk_versions_subject_id"), nullable=False
        ),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("schema_id", sa.Integer, sa.ForeignKey("schemas.id", name="fk_versions_schema_id"), nullable=False),
        sa.PrimaryKeyConstraint("sequence", name="pk_versions"),
        sa.UniqueConstraint("subject_id", "version", name="uq_versions_subject_id_version"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "snapshots",
        sa.Column("plan_key", sa.String(64)),
        sa.Column("schema_id", sa.Integer, sa.ForeignKey("schemas.id", name="fk_snapshots_schema_id"), nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("plan_key", name="pk_snapshots"),
    )
