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
    error_detail TEXT
) STRICT;

CREATE INDEX jobs_by_caller ON jobs (caller);
CREATE INDEX jobs_by_end ON jobs (ended_us);
CREATE INDEX jobs_by_rare_status ON jobs (caller, status) WHERE status <> 'succeeded';
CREATE UNIQUE INDEX jobs_by_key ON jobs (caller, key) WHERE key IS NOT NULL;
