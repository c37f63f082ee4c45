-- One row for each input file or query result, and for each other change to a table's rows, committed with that change.
CREATE TABLE audit.AUD_LOADS (
    LOAD_ID BIGINT NOT NULL,  -- grows in the order of commits
    TARGET_TABLE VARCHAR NOT NULL,
    PIPELINE_RUN_ID BIGINT NOT NULL,
    ROWS_ADDED BIGINT NOT NULL,  -- a row that is updated counts as added and as removed
    ROWS_REMOVED BIGINT NOT NULL,
    LOADED_AT TIMESTAMP NOT NULL,
    ACTION VARCHAR NOT NULL DEFAULT 'load',  -- load, skip, unload; or renew, for an overwrite with nothing new
    REPLACED_BY BIGINT,  -- the load that replaced this one; null while it is active
    REASON VARCHAR,
    SOURCE_FILE VARCHAR,
    FILE_SIZE BIGINT,
    FILE_SHA256 VARCHAR,
    FILE_STAMP VARCHAR,  -- the version token; a file is not read again while it is unchanged
    ROW_MARKS VARCHAR,  -- digests of three rows of an appended file; files that share one are compared
    CONTROL_FILE_TEXT VARCHAR,
    DELIVERED_AT TIMESTAMP,  -- when this content was first loaded; a reload keeps it
    ROWS_READ BIGINT,
    ROWS_WRITTEN BIGINT,  -- a merge writes only the rows that are new or changed
    ROWS_WITH_ERRORS BIGINT,
    LATE_ROWS BIGINT,
    LOAD_MODE VARCHAR,
    MERGE_KEY VARCHAR,
    ENGINE VARCHAR,
    STORED_IN VARCHAR,  -- a JSON array of the Parquet files that Spark wrote, under the setting spark.path
    CURSOR_COLUMN VARCHAR,
    CURSOR_VALUE VARCHAR,
    CONFORMANCE_FINGERPRINT VARCHAR,
    MAPPING_VERSIONS VARCHAR,  -- a JSON object
    INPUTS_FINGERPRINT VARCHAR  -- everything that determines an overwrite's rows, besides the file's content
);

-- The fetched rows that a cursor's next fetch will return again.
CREATE TABLE audit.AUD_CURSOR_BOUNDARIES (
    TARGET_TABLE VARCHAR NOT NULL,
    COLUMN_TYPES JSON NOT NULL,
    ROW_DIGESTS VARCHAR[]
);

CREATE TABLE audit.AUD_CONTROL_MEASURES (
    LOAD_ID BIGINT NOT NULL,
    TARGET_TABLE VARCHAR NOT NULL,
    PIPELINE_RUN_ID BIGINT NOT NULL,
    CONTROL_FILE VARCHAR,
    CHECKPOINT_ORDER INTEGER NOT NULL,
    CHECKPOINT_NAME VARCHAR NOT NULL,
    CONTROL_NAME VARCHAR NOT NULL,
    CONTROL_TYPE VARCHAR NOT NULL,
    CONTROL_COLUMN VARCHAR,
    EXPECTED_VALUE VARCHAR,
    MEASURED_VALUE VARCHAR,
    MEASURED_AT TIMESTAMP NOT NULL
);
