-- Each covers the columns that say which job this is. They are null in rows from before this version.
-- Of answer, form, error_code and error_detail.
ALTER TABLE jobs ADD COLUMN ending_checksum BLOB;
-- Of queue_order.
ALTER TABLE jobs ADD COLUMN order_checksum BLOB;
-- A damaged index can hide a row, so a key counts as unused only if this second index agrees.
CREATE INDEX jobs_by_key_copy ON jobs (key, caller) WHERE key IS NOT NULL;
