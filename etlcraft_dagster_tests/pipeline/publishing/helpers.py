"""Configures and reads a target of `publish`."""

import duckdb

from etlcraft_dagster_tests.support.postgres import execute_sql


class TargetFixture:
    """The only target of `project`: the PostgreSQL database at `url`, or without one, published.duckdb."""

    def __init__(self, project, url=None):
        self.project, self.url, self.path = project, url, project.root / "published.duckdb"
        self.configure()

    def configure(self, **fields):
        """Write the project's settings, with `fields` added to the target."""
        target = {"connection": "reporting"} if self.url else {"path": self.path.name}
        self.project.write_settings(connections={"reporting": self.url} if self.url else {}, publish=[target | fields])

    def execute_sql(self, sql, *, read_only=True):
        """Return the rows of `sql` in the target."""
        if self.url:
            return execute_sql(self.url, sql)
        with duckdb.connect() as connection:  # a new instance, because a cached one would keep the replaced file open
            connection.execute(f"ATTACH '{self.path}' AS target (READ_ONLY {read_only}); USE target")
            return connection.execute(sql).fetchall()

    def select_ids(self, table="orders"):
        return [value for (value,) in self.execute_sql(f"SELECT id FROM shop.{table} ORDER BY id")]

    def publish(self, exit_code=0):
        return self.project.invoke_cli("publish", exit_code=exit_code)

    def load_and_publish(self, file_name, content):
        """Write, load and evaluate an input file of shop.orders, and return the output of `etlcraft publish`."""
        self.project.write_csv(file_name, content)
        self.project.load_and_evaluate()
        return self.publish()
