-- Compressing strings that are mostly distinct would take half of the time of opening a flag.
ALTER TABLE audit.AUD_BUSINESS_RULES_RESULTS RENAME TO old_results;
CREATE TABLE audit.AUD_BUSINESS_RULES_RESULTS (
    BUSINESS_RULE_RESULT_ID BIGINT NOT NULL DEFAULT nextval('audit.flag_ids'),
    BUSINESS_RULE_RUN_ID BIGINT,
    BUSINESS_RULE_ID BIGINT,
    BUSINESS_RULE_KEY VARCHAR USING COMPRESSION uncompressed,
    TARGET_TABLE VARCHAR NOT NULL,
    STATUS VARCHAR NOT NULL,  -- the rule's type
    ACTIVE_FLAG VARCHAR NOT NULL DEFAULT 'Y',
    START_DATE TIMESTAMP NOT NULL,
    END_DATE TIMESTAMP,
    BUSINESS_RULE_NAME VARCHAR NOT NULL,
    CLEARED_REASON VARCHAR,
    CLEARED_BY_RULE_RUN_ID BIGINT,
    CLEARED_WHILE_WAIVED BOOLEAN,
    -- The evidence, from the evaluation that opened the flag:
    ROW_COUNT BIGINT,
    SAMPLES VARCHAR USING COMPRESSION uncompressed,  -- JSON objects, separated by commas
    SOURCE_FILES VARCHAR  -- one on each line
);
INSERT INTO audit.AUD_BUSINESS_RULES_RESULTS BY NAME FROM audit.old_results ORDER BY BUSINESS_RULE_RESULT_ID;
DROP TABLE audit.old_results;

-- Whether AUD_VIOLATIONS has the rule's violations.
ALTER TABLE audit.AUD_BUSINESS_RULES_RUN_LOG ADD COLUMN TRACKS_LOADS BOOLEAN;
-- For `scope: table`, a JSON object with the last load id, row count and definition hash of each table that was read.
ALTER TABLE audit.AUD_BUSINESS_RULES_RUN_LOG ADD COLUMN INPUT_VERSIONS VARCHAR;

-- A flag has at most one waiver that is not revoked, so the flag's id identifies that waiver.
ALTER TABLE audit.AUD_WAIVERS ADD COLUMN LOGIN_NAME VARCHAR;
ALTER TABLE audit.AUD_WAIVERS ADD COLUMN IS_SUPERSEDED BOOLEAN DEFAULT false;
-- One digest of DIGEST_COLUMNS for each row that it covers.
-- Null before they are computed, and once it can no longer apply.
ALTER TABLE audit.AUD_WAIVERS ADD COLUMN ROW_DIGESTS VARCHAR[];
ALTER TABLE audit.AUD_WAIVERS ADD COLUMN DIGEST_COLUMNS VARCHAR[];

-- The loads in which a key violates a rule, for tables in which a key can have rows from several loads.
CREATE TABLE audit.AUD_VIOLATIONS (
    TARGET_TABLE VARCHAR NOT NULL,
    BUSINESS_RULE_NAME VARCHAR NOT NULL,
    BUSINESS_RULE_KEY VARCHAR USING COMPRESSION uncompressed,
    PIPELINE_RUN_ID BIGINT NOT NULL,  -- -1 for rows that have none
    WAIVED_FLAG_ID BIGINT  -- the flag whose waiver covers these rows
);
INSERT INTO audit.AUD_VIOLATIONS
SELECT DISTINCT TARGET_TABLE, BUSINESS_RULE_NAME, BUSINESS_RULE_KEY, coalesce(PIPELINE_RUN_ID, -1), NULL
FROM audit.AUD_SUPERSEDED_BREACHES;
DROP TABLE audit.AUD_SUPERSEDED_BREACHES;
CREATE VIEW audit.AUD_SUPERSEDED_BREACHES AS
SELECT * EXCLUDE (WAIVED_FLAG_ID) REPLACE (nullif(PIPELINE_RUN_ID, -1) AS PIPELINE_RUN_ID)
FROM audit.AUD_VIOLATIONS v WHERE NOT EXISTS (
    FROM audit.AUD_BUSINESS_RULES_RESULTS f WHERE ACTIVE_FLAG = 'Y' AND f.TARGET_TABLE = v.TARGET_TABLE
        AND f.BUSINESS_RULE_NAME = v.BUSINESS_RULE_NAME AND f.BUSINESS_RULE_KEY IS NOT DISTINCT FROM v.BUSINESS_RULE_KEY
);

-- How each load with violations compares with a rule's percentage threshold.
CREATE TABLE audit.AUD_LOAD_THRESHOLDS (
    TARGET_TABLE VARCHAR NOT NULL,
    BUSINESS_RULE_NAME VARCHAR NOT NULL,
    PIPELINE_RUN_ID BIGINT NOT NULL,
    -- passed; exceeded; pending, which each run checks; or baseline, the newest load when the threshold was set
    STATUS VARCHAR NOT NULL
);

CREATE VIEW audit.unexpired_waivers AS FROM audit.AUD_WAIVERS
WHERE REVOKED_AT IS NULL AND (VALID_UNTIL IS NULL OR VALID_UNTIL >= make_timestamp(epoch_us(now()))::DATE);

CREATE VIEW audit.waiver_details AS
SELECT f.TARGET_TABLE AS target_table, f.BUSINESS_RULE_NAME AS rule, f.BUSINESS_RULE_KEY AS key,
    w.WAIVED_BY AS waived_by, w.REASON AS reason, w.WAIVED_AT AS waived_at, w.VALID_UNTIL AS until,
    CASE
        WHEN w.IS_SUPERSEDED THEN 'superseded'
        WHEN w.REVOKED_AT IS NOT NULL THEN 'revoked'
        WHEN f.ACTIVE_FLAG = 'N' THEN 'ended'
        WHEN w.VALID_UNTIL < make_timestamp(epoch_us(now()))::DATE THEN 'expired'
        ELSE 'active'
    END AS status,
    BUSINESS_RULE_RESULT_ID AS flag_id, w.LOGIN_NAME AS login_name,
    w.REVOKED_BY AS revoked_by, w.REVOKED_REASON AS revoked_reason, w.REVOKED_AT AS revoked_at
FROM audit.AUD_WAIVERS w JOIN audit.AUD_BUSINESS_RULES_RESULTS f USING (BUSINESS_RULE_RESULT_ID);

CREATE OR REPLACE VIEW audit.waivers AS
SELECT * EXCLUDE (login_name, revoked_by, revoked_reason, revoked_at) FROM audit.waiver_details;

CREATE OR REPLACE VIEW audit.flags AS
SELECT TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, STATUS AS type, BUSINESS_RULE_KEY AS key,
    START_DATE AS flagged_at, END_DATE AS cleared_at, CLEARED_REASON AS cleared_reason,
    if(
        END_DATE IS NULL,
        BUSINESS_RULE_RESULT_ID IN (SELECT BUSINESS_RULE_RESULT_ID FROM audit.unexpired_waivers WHERE NOT IS_SUPERSEDED),
        coalesce(CLEARED_WHILE_WAIVED, false)
    ) AS waived
FROM audit.AUD_BUSINESS_RULES_RESULTS;

CREATE VIEW audit.flag_evidence AS
SELECT TARGET_TABLE AS target_table, BUSINESS_RULE_NAME AS rule, BUSINESS_RULE_KEY AS key, START_DATE AS flagged_at,
    ROW_COUNT AS row_count, concat('[', SAMPLES, ']')::JSON AS samples
FROM audit.AUD_BUSINESS_RULES_RESULTS WHERE ROW_COUNT IS NOT NULL;

CREATE OR REPLACE VIEW audit.rule_progress AS
SELECT TARGET_TABLE, BUSINESS_RULE_NAME, unnest(arg_max(
    struct_pack(
        STATUS, TASK_RUN_ID, FINGERPRINT, KEY_COLUMNS, JUDGED_LOAD_ID, TABLE_ROWS, INSERTED, TRACKS_LOADS,
        INPUT_VERSIONS, BUSINESS_RULE_SQL
    ),
    BUSINESS_RULE_RUN_ID
))
FROM audit.AUD_BUSINESS_RULES_RUN_LOG WHERE STATUS <> 'FAILED' GROUP BY TARGET_TABLE, BUSINESS_RULE_NAME;
