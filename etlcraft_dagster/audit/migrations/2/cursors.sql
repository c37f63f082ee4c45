-- Where a cursor's next fetch starts. Without a row here, it starts at the CURSOR_VALUE of the table's last load.
-- COLUMN_TYPES and ROW_DIGESTS are null in new rows, whose digests are in AUD_CURSOR_ROWS.
ALTER TABLE audit.AUD_CURSOR_BOUNDARIES ALTER COLUMN_TYPES DROP NOT NULL;
-- AUD_CURSOR_ROWS is complete from this value on; null if it has all loaded rows.
ALTER TABLE audit.AUD_CURSOR_BOUNDARIES ADD COLUMN LOWER_BOUND VARCHAR;
-- No open transaction of the source can commit a smaller value.
ALTER TABLE audit.AUD_CURSOR_BOUNDARIES ADD COLUMN COMMITTED_VALUE VARCHAR;
-- The setting from which LOWER_BOUND was computed.
ALTER TABLE audit.AUD_CURSOR_BOUNDARIES ADD COLUMN LOOKBACK VARCHAR;
-- JSON: the next COMMITTED_VALUE, and the transactions that must end first.
ALTER TABLE audit.AUD_CURSOR_BOUNDARIES ADD COLUMN PENDING_CHECKPOINT VARCHAR;

UPDATE audit.AUD_CURSOR_BOUNDARIES b SET LOWER_BOUND = l.CURSOR_VALUE, COMMITTED_VALUE = l.CURSOR_VALUE
FROM (
    SELECT TARGET_TABLE, arg_max_null(CURSOR_VALUE, LOAD_ID) AS CURSOR_VALUE
    FROM audit.AUD_LOADS WHERE ACTION = 'load' GROUP BY ALL
) l
WHERE l.TARGET_TABLE = b.TARGET_TABLE;

-- One row for each loaded row that a cursor's next fetch may return again.
CREATE TABLE audit.AUD_CURSOR_ROWS (
    TARGET_TABLE VARCHAR NOT NULL,
    DIGEST_SCHEMA VARCHAR NOT NULL,  -- JSON: the column types of ROW_DIGEST, and the column names of KEY_DIGEST
    CURSOR_VALUE VARCHAR,
    ROW_DIGEST UUID NOT NULL,  -- an MD5 hash
    KEY_DIGEST UUID
);

INSERT INTO audit.AUD_CURSOR_ROWS
SELECT
    TARGET_TABLE,
    json_object('column_types', COLUMN_TYPES, 'key_names', json_array()),
    LOWER_BOUND,
    unnest(ROW_DIGESTS)::UUID,
    NULL
FROM audit.AUD_CURSOR_BOUNDARIES;
