"""Runs the Alembic migrations in the transaction that `EngineDbConnection` provides."""

from alembic import context

context.configure(**context.config.attributes, transactional_ddl=True)
context.run_migrations()
