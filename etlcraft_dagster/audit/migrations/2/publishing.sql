-- AUD_PUBLISHED also tracks the targets of `publish`. There, an ID is a hash of LOCATOR within its partition.
ALTER TABLE audit.AUD_PUBLISHED ADD COLUMN PARTITION_ID BIGINT DEFAULT 0;
ALTER TABLE audit.AUD_PUBLISHED ADD COLUMN LOCATOR VARCHAR[];  -- the column values by which the target deletes the rows
