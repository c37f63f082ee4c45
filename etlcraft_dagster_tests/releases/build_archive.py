"""Runs a released `etlcraft` on a small project, and archives what it wrote for test_upgrade.py.

Usage: python -m etlcraft_dagster_tests.releases.build_archive /tmp/release/bin/etlcraft /tmp/project ARCHIVE.tar.xz

Dagster stores the paths of the interpreter and the project, and the Engine DB stores the host name, so run it where
those can be published, such as in a container. Never rebuild an existing archive with a later release.
"""

import argparse
import os
import subprocess
import tarfile
from functools import partial
from pathlib import Path

from etlcraft_dagster_tests.support.definitions import LARGE_RULE, NEGATIVE_RULE
from etlcraft_dagster_tests.support.project import ProjectFixture
from etlcraft_dagster_tests.support.webhook import start_webhook_server


def define_tables(project):
    """Define a table for each load mode, a cursor source, a mapping table and a rule with a threshold."""
    project.write_file("mappings/countries/v1.csv", "code,name\nNO,Norway\nCH,Switzerland\n")
    project.define_table(
        "depots",
        key="id",
        load="overwrite",
        rules=[{"name": "known_size", "accepted_values": {"column": "size", "values": ["small", "large"]}}],
    )
    project.define_orders(
        NEGATIVE_RULE,
        {"name": "known_depot", "references": {"column": "depot", "table": "shop.depots", "to": "id"}},
        LARGE_RULE | {"type": "REPORT"},
        load="append",
        conformance=[
            {"rule": "uppercase", "input": "country", "output": "code"},
            {
                "rule": "mapping",
                "table": "countries",
                "version": 1,
                "join": {"code": "code"},
                "outputs": {"country_name": "name"},
            },
        ],
    )
    project.define_table(
        "products",
        {"columns": {"id": "long", "price": "integer"}},
        key="id",
        load="scd1",
        missing_keys="close",
        rules=[{"name": "priced", "not_null": ["price"]}, {"name": "unique_name", "unique": ["name"]}],
    )
    project.define_table(
        "customers",
        {"files": "landing/customers/{day}.csv", "columns": {"id": "long", "day": "date"}},
        key="id",
        load="scd2",
        order_by="day",
        rules=[{"name": "has_city", "sql": "SELECT 1 WHERE t.city = 'unknown'", "key": ["id", "city"]}],
    )
    project.define_table(
        "moves",
        {"sql": "SELECT id, city, day AS since FROM shop.customers", "cursor": "since"},
        load="append",
    )
    project.define_table(
        "refunds",
        {"columns": {"id": "long", "amount": "integer"}},
        key="id",
        load="append",
        rules=[NEGATIVE_RULE | {"fail_above": 1}, LARGE_RULE],
    )


def write_history(project, run_release):
    """Load three rounds of files through `run_release`. The last run exceeds the threshold of shop.refunds."""
    project.write_csv("1.csv", "id,size / A,small / B,huge", "depots")
    project.write_csv("1.csv", "id,amount,depot,country / 1,-1,A,no / 2,-2,A,ch / 3,-3,B,no / 4,400,C,zz")
    project.write_csv("1.csv", "id,name,price / 1,pen,2 / 2,ink, / 3,pad,4", "products")
    project.write_csv("2026-03-01.csv", "id,city / 1,Oslo / 2,unknown", "customers")
    project.write_csv("1.csv", "id,amount / 1,5", "refunds")
    run_release("run")

    project.write_csv("2.csv", "id,amount,depot,country / 2,20,A,ch / 5,50,B,no")
    project.write_csv("3.csv", "id,amount,depot,country / 6,-6,A,no")
    project.write_csv("2.csv", "id,name,price / 1,pen,3 / 3,pad,4", "products")
    project.write_csv("2026-03-04.csv", "id,city / 1,Riga", "customers")
    run_release("run")
    run_release("unload", "shop.orders", "landing/orders/3.csv", "--reason", "test data")
    run_release("waive", "shop.orders", "negative", "1", "3", "--reason", "agreed refund", "--by", "finance")
    run_release("waive", "shop.orders", "negative", "1", "--revoke", "--by", "finance")

    project.write_csv("2.csv", "id,amount / 2,-2 / 3,-3 / 4,400", "refunds")
    run_release("run", exit_code=1)


def run_executable(executable, project, *arguments, exit_code=0):
    """Run `executable` in `project` and assert its `exit_code`."""
    env = os.environ | {"ETLCRAFT_PROJECT": str(project.root), "DAGSTER_HOME": str(project.root / ".dagster")}
    result = subprocess.run([executable, *arguments], cwd=project.root, env=env)
    assert result.returncode == exit_code, f"{arguments} exited with {result.returncode}, expected {exit_code}"


def remove_owner(member):
    """Return the tar entry `member` without its user and group."""
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("executable", type=Path, help="the release's etlcraft script")
    parser.add_argument("project_directory", type=Path, help="a directory that does not exist yet")
    parser.add_argument("archive", type=Path, help="the .tar.xz file to create")
    arguments = parser.parse_args()

    arguments.project_directory.mkdir(parents=True)
    project = ProjectFixture(arguments.project_directory.absolute())
    define_tables(project)
    with start_webhook_server(project):
        write_history(project, partial(run_executable, arguments.executable.absolute(), project))
    project.write_settings()  # The webhook URL is no longer valid.
    with tarfile.open(arguments.archive, "x:xz") as archive:
        archive.add(project.root, arcname=".", filter=remove_owner)


if __name__ == "__main__":
    main()
