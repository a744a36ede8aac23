-- What each caller's answers take, kept current so that no job has to add it up.
CREATE TABLE usage (caller TEXT PRIMARY KEY, answer_bytes INTEGER NOT NULL) STRICT;

ALTER TABLE jobs ADD COLUMN answer_bytes INTEGER AS (ifnull(octet_length(answer) + ifnull(length(padding), 0), 0));
INSERT INTO usage SELECT caller, sum(answer_bytes) FROM jobs GROUP BY caller;

CREATE TRIGGER count_inserted AFTER INSERT ON jobs BEGIN
    INSERT INTO usage VALUES (new.caller, new.answer_bytes)
    ON CONFLICT (caller) DO UPDATE SET answer_bytes = answer_bytes + excluded.answer_bytes WHERE excluded.answer_bytes > 0;
END;
CREATE TRIGGER count_updated AFTER UPDATE OF answer ON jobs BEGIN
    UPDATE usage SET answer_bytes = answer_bytes + new.answer_bytes - old.answer_bytes WHERE caller = new.caller;
END;
CREATE TRIGGER count_deleted AFTER DELETE ON jobs WHEN old.answer_bytes > 0 BEGIN
    UPDATE usage SET answer_bytes = answer_bytes - old.answer_bytes WHERE caller = old.caller;
END;

CREATE INDEX jobs_unkept ON jobs (caller) WHERE answer IS NOT NULL AND key IS NULL AND queue_order IS NULL;
