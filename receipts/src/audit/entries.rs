//! Checks one tile's leaves against their proven hashes, and its envelopes against those leaves.

use std::io::{BufRead, BufReader, Read};

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::source::{self, LogSource};
use super::{AuditError, LogFaultKind};
use crate::bundle::DsseEnvelope;
use crate::envelope::{Envelope, pae};
use crate::json;
use crate::merkle::{Hash, leaf_hash, sha256};
use crate::statement::{MAX_PAYLOAD_BYTES, ParsedStatement};
use crate::tile::{self, FULL_WIDTH, LogTile, TileLayer};
use crate::trust::TrustedLog;

/// The largest payload in base64, with room for the rest of its envelope.
const MAX_LINE_BYTES: u64 = MAX_PAYLOAD_BYTES as u64 * 3 / 2;
/// Envelopes are checked together until they come to this much.
const GROUP_BYTES: usize = 4 << 20;

/// A claim that a trusted key signed within its range, and that the checkpoint covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditedEntry {
    /// The entry's place in the log, from 0.
    pub index: u64,
    /// The entry's [digest](crate::LogStatement::digest). No earlier entry has it.
    pub digest: [u8; 32],
    /// The OpenSSH fingerprint of the receipt key.
    pub key_id: String,
    /// Such as `urn:joulemux:receipt:v1`.
    pub predicate_type: String,
    /// What the subject is called.
    pub subject_name: String,
    /// The SHA-256 of the bytes that the claim is about.
    pub subject_sha256: [u8; 32],
    /// The claim as it was signed: a JSON object that repeats no key.
    pub predicate: String,
}

pub(super) struct TileEntries<'a> {
    log: &'a TrustedLog,
    tile: LogTile,
    leaf_hashes: Vec<Hash>,
    leaves: Vec<Vec<u8>>,
    lines: BufReader<Box<dyn Read>>,
    has_grown: bool,
    checked: usize,
}

impl<'a> TileEntries<'a> {
    pub(super) fn open(
        source: &dyn LogSource,
        log: &'a TrustedLog,
        tile: LogTile,
        leaf_hashes: Vec<Hash>,
    ) -> Result<Self, AuditError> {
        let leaves = fetch_leaves(source, LogTile { layer: TileLayer::Leaves, ..tile }, &leaf_hashes)?;
        let tile = LogTile { layer: TileLayer::Envelopes, ..tile };
        let source::TileFile { contents, has_grown } = source::open_tile(source, tile)?;
        Ok(Self {
            log,
            tile,
            leaf_hashes,
            leaves,
            lines: BufReader::with_capacity(64 << 10, contents),
            has_grown,
            checked: 0,
        })
    }

    /// The next entries, up to the first that is faulty.
    pub(super) fn next_group(&mut self) -> Result<Option<Vec<Result<AuditedEntry, AuditError>>>, AuditError> {
        let start = self.checked;
        let left = self.leaves.len() - self.checked;
        let mut lines = Vec::new();
        let mut bytes = 0;
        while lines.len() < left
            && bytes < GROUP_BYTES
            && let Some(line) = self.next_line()?
        {
            bytes += line.len();
            lines.push(line);
        }
        if lines.is_empty() {
            let unreadable = |cause| source::unreadable(self.tile, cause);
            let is_whole = left == 0 && (self.has_grown || self.lines.fill_buf().map_err(unreadable)?.is_empty());
            return if is_whole { Ok(None) } else { Err(self.misplaced(&[])) };
        }
        let log = self.log;
        let first_index = self.tile.items().start + start as u64;
        let pairs = lines.par_iter().zip(&self.leaves[start..]).enumerate();
        let outcomes: Vec<_> =
            pairs.map(|(offset, (line, leaf))| check(log, first_index + offset as u64, leaf, line)).collect();

        let mut group: Vec<_> = outcomes.into_iter().map_while(|outcome| outcome).collect();
        self.checked += group.len();
        if group.len() < lines.len() {
            group.push(Err(self.misplaced(&lines[group.len()..])));
        }
        Ok(Some(group))
    }

    fn next_line(&mut self) -> Result<Option<Vec<u8>>, AuditError> {
        let mut line = Vec::new();
        let read = (&mut self.lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        Ok((read.map_err(|cause| source::unreadable(self.tile, cause))? > 0).then_some(line))
    }

    /// Reads on from the first wrong line, since what follows tells a dropped entry from a moved one.
    fn misplaced(&mut self, lines_in_hand: &[Vec<u8>]) -> AuditError {
        let mut found: Vec<_> = lines_in_hand.iter().map(|line| leaf_hash_of(self.log, line)).collect();
        while found.len() <= FULL_WIDTH as usize {
            match self.next_line() {
                Ok(Some(line)) => found.push(leaf_hash_of(self.log, &line)),
                Ok(None) => break,
                Err(error) => return error,
            }
        }
        diagnose(self.tile, &self.leaf_hashes, self.checked, &found)
    }
}

fn fetch_leaves(source: &dyn LogSource, tile: LogTile, leaf_hashes: &[Hash]) -> Result<Vec<Vec<u8>>, AuditError> {
    let file = source::open_tile(source, tile)?;
    let bytes = source::read(file.contents, tile, FULL_WIDTH * (2 + u64::from(u16::MAX)))?;
    let wanted = if file.has_grown { tile.width } else { 2 * FULL_WIDTH };
    let leaves: Vec<_> = tile::split_leaves(&bytes).take(wanted as usize).collect();
    let found: Vec<_> = leaves.iter().map(|leaf| leaf.map(leaf_hash)).collect();
    let sound = found.iter().zip(leaf_hashes).take_while(|(found, logged)| **found == Some(**logged)).count();
    if sound < found.len().max(leaf_hashes.len()) {
        return Err(diagnose(tile, leaf_hashes, sound, &found[sound..]));
    }
    Ok(leaves.into_iter().flatten().map(<[u8]>::to_vec).collect())
}

/// Names what happened to a file whose first `sound` items are right. `rest` has the leaf hash of
/// each later item that has one.
fn diagnose(tile: LogTile, logged: &[Hash], sound: usize, rest: &[Option<Hash>]) -> AuditError {
    let first_index = tile.items().start;
    let belongs_at = rest.first().map(|found| logged.iter().position(|hash| Some(*hash) == *found));
    let comes_later = logged.get(sound).is_some_and(|hash| rest.contains(&Some(*hash)));
    let entry = |offset: usize| first_index + offset as u64;
    let (kind, detail) = match belongs_at {
        None => (LogFaultKind::Dropped, "ends before it".into()),
        Some(Some(other)) if other < sound => (LogFaultKind::Duplicated, format!("has entry {} again", entry(other))),
        Some(Some(other)) if comes_later => {
            (LogFaultKind::Reordered, format!("has entry {} in its place", entry(other)))
        }
        Some(Some(other)) => (LogFaultKind::Dropped, format!("skips to entry {}", entry(other))),
        Some(None) if sound == logged.len() => (LogFaultKind::Edited, "goes on after its last entry".into()),
        Some(None) => (LogFaultKind::Edited, "does not have what was logged there".into()),
    };
    kind.at(entry(sound), format!("{tile} {detail}"))
}

fn parse(line: &[u8]) -> Option<Envelope> {
    json::parse_exactly::<DsseEnvelope>(line).ok()?.with_leaf(Vec::new()).ok()
}

/// The hash of the leaf that would record this line's envelope.
fn leaf_hash_of(log: &TrustedLog, line: &[u8]) -> Option<Hash> {
    let Envelope { payload, signature, key_id, .. } = parse(line)?;
    let key = &log.key_range(&key_id)?.key;
    Some(leaf_hash(&key.leaf(&sha256(&[&pae(&payload)]), &signature)))
}

/// Gives `None` if `line` is not the envelope that `leaf` records.
fn check(log: &TrustedLog, index: u64, leaf: &[u8], line: &[u8]) -> Option<Result<AuditedEntry, AuditError>> {
    let Some(key_range) = log.key_ranges.iter().find(|key_range| key_range.key.is_named_in(leaf)) else {
        let detail = "its key is not in the trust folder; after a rotation, export the keys again";
        return Some(Err(LogFaultKind::Untrusted.at(index, detail)));
    };
    let Envelope { payload, signature, key_id, .. } = parse(line)?;
    let pae = pae(&payload);
    let digest = sha256(&[&pae]);
    if key_id != key_range.key.id() || key_range.key.leaf(&digest, &signature) != leaf {
        return None;
    }
    if !key_range.key.has_signed(&pae, &signature) {
        return Some(Err(LogFaultKind::Invalid.at(index, format!("{key_id} did not sign this payload"))));
    }
    if let Err(detail) = key_range.check(index) {
        return Some(Err(LogFaultKind::KeyOutOfRange.at(index, detail)));
    }
    let entry = read_entry(index, digest, key_id, &payload);
    Some(entry.map_err(|cause| LogFaultKind::Invalid.at(index, format!("its payload is not a statement: {cause}"))))
}

fn read_entry(index: u64, digest: Hash, key_id: String, payload: &[u8]) -> Result<AuditedEntry, String> {
    #[derive(Deserialize)]
    struct Raw<'a> {
        #[serde(borrow)]
        predicate: &'a RawValue,
    }
    let ParsedStatement { predicate_type, subject_name, subject_sha256, .. } = ParsedStatement::parse(payload)?;
    let Raw { predicate } = serde_json::from_slice(payload).map_err(|error| error.to_string())?;
    Ok(AuditedEntry {
        index,
        digest,
        key_id,
        predicate_type,
        subject_name,
        subject_sha256,
        predicate: predicate.get().into(),
    })
}
