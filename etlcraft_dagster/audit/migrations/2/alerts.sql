-- A digest of the webhook's URL. Null for a position that every webhook has reached.
ALTER TABLE audit.AUD_ALERTS ADD COLUMN WEBHOOK_ID VARCHAR;
ALTER TABLE audit.AUD_ALERTS ADD COLUMN LAST_LOAD_ID BIGINT;
INSERT INTO audit.AUD_ALERTS (LAST_RULE_RUN_ID, LAST_LOAD_ID)
SELECT max(LAST_RULE_RUN_ID), (SELECT coalesce(max(LOAD_ID), 0) FROM audit.AUD_LOADS)
FROM audit.AUD_ALERTS HAVING count(*) > 0;
