"""Defines the tables as the newest migration leaves them.

A source is text, never a JSON column, which could reorder keys.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

# One row. Each change starts by raising it, so changes take turns and their numbers are in the order of their commits.
head = Table("head", metadata, Column("sequence", BigInteger, nullable=False))

schemas = Table(
    "schemas",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("digest", String(64), nullable=False, unique=True),
    Column("kind", String(16), nullable=False),
    Column("report", Text, nullable=False),
    Column("source", Text, nullable=False),
    sqlite_autoincrement=True,
)

# What a schema's `$ref`s name. One that is not declared was written as `registry:SUBJECT/NUMBER`.
schema_references = Table(
    "links",
    metadata,
    Column("schema_id", ForeignKey("schemas.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("subject", String(255), nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("is_declared", Boolean, nullable=False),
)

versions = Table(
    "versions",
    metadata,
    Column("subject", String(255), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("schema_id", ForeignKey("schemas.id"), nullable=False, index=True),
    Column("is_deleted", Boolean, nullable=False),
)

# What each `SUBJECT/SELECTOR` names, and since which change. A row that names nothing stays, so that decoders hear it.
bindings = Table(
    "bindings",
    metadata,
    Column("subject", String(255), primary_key=True),
    Column("selector", String(64), primary_key=True),
    Column("version", Integer),
    Column("sequence", BigInteger, nullable=False, index=True),
)

# The empty subject holds the default.
settings = Table(
    "settings",
    metadata,
    Column("subject", String(255), primary_key=True),
    Column("name", String(32), primary_key=True),
    Column("value", Text, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("plan_key", String(64), primary_key=True),
    Column("schema_id", ForeignKey("schemas.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("edition", String(16), nullable=False, index=True),
    Column("data", LargeBinary, nullable=False),
)

decoders = Table(
    "decoders",
    metadata,
    Column("connection", String(32), primary_key=True),
    Column("id", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("revision", Text, nullable=False),
    Column("sequence", BigInteger),
    Column("pending", Integer, nullable=False),
    Column("seen", Double, nullable=False),
)

holdings = Table(
    "holdings",
    metadata,
    Column("connection", ForeignKey("decoders.connection", ondelete="CASCADE"), primary_key=True),
    Column("digest", String(64), primary_key=True),
)
