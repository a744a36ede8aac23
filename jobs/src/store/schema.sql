CREATE TABLE jobs (
    created_us INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    caller TEXT NOT NULL,
    op TEXT NOT NULL,
    key BLOB,
    fingerprint BLOB,
    -- While this is null, the ending below counts only if the log has the job's receipt.
    ended_us INTEGER,
    status TEXT NOT NULL,
    -- Of an asynchronous job.
    queue_order TEXT,
    starts INTEGER NOT NULL DEFAULT 0,
    -- SQLite can leave stale copies of a row's first page behind when it rebalances a tree. A page of
    -- zeros here pushes a transcript into overflow pages, which never move and are wiped when freed.
    padding BLOB,
    answer TEXT,
    form TEXT,
    error_code TEXT,
    error_detail TEXT,
    answer_bytes INTEGER AS (ifnull(octet_length(answer) + ifnull(length(padding), 0), 0))
) STRICT;

CREATE INDEX jobs_by_caller ON jobs (caller);
CREATE INDEX jobs_by_end ON jobs (ended_us);
CREATE INDEX jobs_by_rare_status ON jobs (caller, status) WHERE status <> 'succeeded';
CREATE UNIQUE INDEX jobs_by_key ON jobs (caller, key) WHERE key IS NOT NULL;
CREATE INDEX jobs_unkept ON jobs (caller) WHERE answer IS NOT NULL AND key IS NULL AND queue_order IS NULL;

-- What each caller's answers take, kept current so that no job has to add it up.
CREATE TABLE usage (caller TEXT PRIMARY KEY, answer_bytes INTEGER NOT NULL) STRICT;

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
