-- One row for each time that the webhook was brought up to date with the log of rule runs.
CREATE TABLE audit.AUD_ALERTS (
    LAST_RULE_RUN_ID BIGINT NOT NULL,
    SENT_AT TIMESTAMP  -- null where alerts began, with nothing sent
);

-- What `publish_flags` last wrote to its copy of each ledger table.
CREATE TABLE audit.AUD_PUBLISHED (
    TABLE_NAME VARCHAR NOT NULL,
    ID BIGINT NOT NULL,
    CHECKSUM BIGINT NOT NULL
);
