-- One row for each value that a table-level rule has measured.
CREATE TABLE audit.AUD_METRICS (
    TARGET_TABLE VARCHAR NOT NULL,
    BUSINESS_RULE_NAME VARCHAR NOT NULL,
    BUSINESS_RULE_KEY VARCHAR,
    BUSINESS_RULE_RUN_ID BIGINT NOT NULL,
    MEASURED_AT TIMESTAMP NOT NULL,
    FINGERPRINT VARCHAR NOT NULL,  -- of what is measured, without the limits; only equal ones share a baseline
    LOAD_ID BIGINT NOT NULL,
    FIRST_LOAD_ID BIGINT NOT NULL,  -- a baseline has one value for each, in this order
    PIPELINE_RUN_ID BIGINT,  -- of a file's load
    ROW_COUNT BIGINT NOT NULL,
    IS_ABSENT BOOLEAN NOT NULL,  -- the group has no rows
    RAW_VALUE VARCHAR,  -- the exact number; for freshness, the latest timestamp
    VALUE DOUBLE,  -- for freshness, the age in seconds
    LOWER_LIMIT DOUBLE,
    UPPER_LIMIT DOUBLE,
    BASELINE DOUBLE,
    PASSED BOOLEAN NOT NULL,
    WAIVED_FLAG_ID BIGINT,
    IS_CURRENT BOOLEAN NOT NULL  -- the rule's open flags are based on this value
);

CREATE VIEW audit.metrics AS
SELECT TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key, VALUE AS value,
    PASSED AS passed, MEASURED_AT AS measured_at
FROM audit.AUD_METRICS;

-- Each load of a file or query result. A file that is read again with the same content keeps its first load.
CREATE VIEW audit.source_loads AS
SELECT target_table, load_id, run_id, source_file, rows_read, is_active, is_unloaded,
    max(load_id) FILTER (is_first) OVER file_loads AS first_load_id,
    arg_max(loaded_at, load_id) FILTER (is_first) OVER file_loads AS first_loaded_at
FROM (
    SELECT TARGET_TABLE AS target_table, LOAD_ID AS load_id, PIPELINE_RUN_ID AS run_id, SOURCE_FILE AS source_file,
        ROWS_READ AS rows_read, LOADED_AT AS loaded_at, REPLACED_BY IS NULL AS is_active,
        coalesce(REPLACED_BY IN (SELECT LOAD_ID FROM audit.AUD_LOADS WHERE ACTION = 'unload'), false) AS is_unloaded,
        coalesce(FILE_SHA256 <> lag(FILE_SHA256) OVER (PARTITION BY TARGET_TABLE, SOURCE_FILE ORDER BY LOAD_ID), true)
            AS is_first
    FROM audit.AUD_LOADS WHERE ACTION = 'load'
)
WINDOW file_loads AS (PARTITION BY target_table, source_file ORDER BY load_id);
