-- Rows of entries, subtrees and checkpoints are only ever added.

-- The public keys that this log is signed with, as in keys/public.json. One row.
CREATE TABLE identity (
    public_keys TEXT NOT NULL
) STRICT;

CREATE TABLE entries (
    log_index INTEGER PRIMARY KEY,
    id        TEXT NOT NULL UNIQUE,
    kind      TEXT NOT NULL,
    key_id    TEXT NOT NULL,
    leaf      BLOB NOT NULL,
    signature BLOB NOT NULL,
    payload   BLOB NOT NULL
) STRICT;

-- The hash of the 2^level leaves from leaf position * 2^level on. C2SP tile N at tile level L is
-- the rows with level 8 * L and positions from 256 * N.
CREATE TABLE subtrees (
    level    INTEGER NOT NULL,
    position INTEGER NOT NULL,
    hash     BLOB NOT NULL,
    PRIMARY KEY (level, position)
) STRICT, WITHOUT ROWID;

-- One for each commit.
CREATE TABLE checkpoints (
    tree_size INTEGER PRIMARY KEY,
    root      BLOB NOT NULL,
    note      TEXT NOT NULL
) STRICT;
