-- Rows of every table but identity and probe are only ever added. An append writes at the end of
-- each table and index, except that of entries.id, so its cost hardly grows with the log.

-- The public keys that this log is signed with, as in keys/public.json. One row.
CREATE TABLE identity (
    key_id      TEXT NOT NULL,
    public_keys TEXT NOT NULL
) STRICT;

-- Each combination of labels that has occurred. There are few, so one index serves every filter.
-- A label that an entry lacks is ''.
CREATE TABLE labels (
    label_set INTEGER PRIMARY KEY,
    kind      TEXT NOT NULL,
    caller    TEXT NOT NULL,
    op        TEXT NOT NULL,
    fabric    TEXT NOT NULL,
    status    TEXT NOT NULL,
    method    TEXT NOT NULL,
    UNIQUE (kind, caller, op, fabric, status, method)
) STRICT;

CREATE TABLE entries (
    log_index INTEGER PRIMARY KEY,
    id        TEXT NOT NULL UNIQUE,
    label_set INTEGER NOT NULL,
    key_id    TEXT NOT NULL,
    leaf      BLOB NOT NULL,
    signature BLOB NOT NULL,
    payload   BLOB NOT NULL
) STRICT;

CREATE INDEX entries_by_labels ON entries (label_set);

-- The hash of each complete subtree, numbered in the order of completion.
CREATE TABLE subtrees (
    serial INTEGER PRIMARY KEY,
    hash   BLOB NOT NULL
) STRICT;

-- One for the empty tree, and one for each commit.
CREATE TABLE checkpoints (
    tree_size INTEGER PRIMARY KEY,
    root      BLOB NOT NULL,
    note      TEXT NOT NULL
) STRICT;

-- Written to after a failed commit, to learn whether commits work again.
CREATE TABLE probe (
    filler BLOB NOT NULL
) STRICT;
