from etlcraft_dagster.sources import FileReader


def read_report(source, content, file_name="1.csv", **fields):
    """Write `content` as an input file, read it to the end and return its `ReadReport`."""
    source.project.write_file(f"landing/t/{file_name}", content.encode())
    [file] = source.list_files(**{"files": f"landing/t/{file_name}", **fields})
    reader = FileReader(source.project.load_config().get_table("t"), file)
    list(reader.read_batches())
    return reader.build_report()
