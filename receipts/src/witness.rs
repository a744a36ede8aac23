//! Cosigning other nodes' checkpoints. A log's first key is believed, and from then on the log may only grow.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::checkpoint::{LogKey, LogSigner};
use crate::json::Base64;
use crate::merkle::Hash;
use crate::peers::{Peer, now_s};
use crate::{Error, Log, PublicKeys, Reader, consistency};

/// A log's latest checkpoint, and the proof that it extends an earlier one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extension {
    checkpoint: String,
    proof: Vec<Base64<Hash>>,
}

impl Reader {
    /// The latest checkpoint, without cosignatures.
    pub fn checkpoint(&self) -> Result<String, Error> {
        Ok(self.store().latest_checkpoint()?.note)
    }

    /// For a witness that last saw this log with `old_size` entries.
    pub fn extension(&self, old_size: u64) -> Result<Extension, Error> {
        let latest = self.store().latest_checkpoint()?;
        let proof = self.store().consistency_proof(old_size, latest.head.size)?;
        Ok(Extension { checkpoint: latest.note, proof: proof.into_iter().map(Base64).collect() })
    }
}

/// Why a witness does not take a peer's keys, or does not cosign.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WitnessError {
    /// The peer is at fault.
    #[error("{0}")]
    Refused(String),
    /// This node is.
    #[error(transparent)]
    Own(#[from] Error),
}

/// One node's memory of the others' keys and checkpoints. All of it is durable before it is acted on.
pub struct Witness {
    data_dir: PathBuf,
    signer: LogSigner,
    peers: Mutex<BTreeMap<String, Peer>>,
    /// Held from reading a peer until its change is on disk, which readers need not wait for.
    changing: Mutex<()>,
}

impl Witness {
    /// Only one process at a time may do this for a log.
    pub fn open(log: &Log) -> Result<Self, Error> {
        let data_dir = log.reader().data_dir().to_owned();
        let peers = Peer::read_all(&data_dir)?.into_iter().map(|peer| (peer.keys.log_key.origin().into(), peer));
        Ok(Self { peers: Mutex::new(peers.collect()), changing: Mutex::default(), signer: log.log_signer(), data_dir })
    }

    /// Remembers a peer's keys, unless they contradict those that it had before, or its log has been rewritten.
    pub fn meet(&self, keys: &PublicKeys) -> Result<(), WitnessError> {
        let origin = keys.origin();
        if origin == self.signer.public.origin() {
            return Err(WitnessError::Refused("its data folder is a copy of this node's; give it an empty one".into()));
        }
        let _turn = self.changing.lock();
        let known = self.lock().get(origin).cloned();
        let first = || Peer { keys: keys.own.clone(), cosigned: None, conflict: None, ours: None };
        let peer = known.unwrap_or_else(first);
        if !keys.own.follows(&peer.keys) {
            return Err(WitnessError::Refused(format!("its keys do not follow from those that {origin} had before")));
        }
        check_no_conflict(&peer)?;
        Ok(self.keep(Peer { keys: keys.own.clone(), ..peer })?)
    }

    /// `own`, with the keys of every node that has been met.
    pub fn all_keys(&self, own: &PublicKeys) -> PublicKeys {
        PublicKeys { own: own.own.clone(), peers: self.lock().values().map(|peer| peer.keys.clone()).collect() }
    }

    /// The size at which a peer's log was last cosigned, unless that was at this very `checkpoint`.
    pub fn last_size(&self, origin: &str, checkpoint: &str) -> Option<u64> {
        let peers = self.lock();
        let peer = peers.get(origin)?;
        let is_seen = peer.cosigned.as_ref().is_some_and(|cosigned| cosigned.starts_with(checkpoint));
        (!is_seen).then(|| peer.cosigned_head().map_or(0, |head| head.size))
    }

    /// Returns the checkpoint with this node's cosignature. One that does not extend the last is kept as
    /// evidence, and that log is never cosigned again.
    pub fn cosign(&self, origin: &str, Extension { checkpoint, proof }: Extension) -> Result<String, WitnessError> {
        let _turn = self.changing.lock();
        let unknown = || WitnessError::Refused(format!("the keys of {origin} are not known"));
        let peer = self.lock().get(origin).cloned().ok_or_else(unknown)?;
        check_no_conflict(&peer)?;
        let head = (peer.keys.log_key.open(&checkpoint))
            .map_err(|cause| WitnessError::Refused(format!("its checkpoint is not sound: {cause}")))?;
        let proof: Vec<Hash> = proof.into_iter().map(|Base64(hash)| hash).collect();
        if peer.cosigned_head().is_some_and(|old| !consistency::holds(old, head, &proof)) {
            self.keep(Peer { conflict: Some(checkpoint), ..peer.clone() })?;
            return Err(rewritten(&peer.keys.log_key));
        }
        let cosigned = format!("{checkpoint}{}", self.signer.cosign(&checkpoint, now_s()));
        self.keep(Peer { cosigned: Some(cosigned.clone()), ..peer })?;
        Ok(cosigned)
    }

    /// Keeps a checkpoint of this node's own log, if the peer has cosigned it.
    pub fn accept(&self, origin: &str, cosigned: String) -> Result<(), Error> {
        let _turn = self.changing.lock();
        let has_signed = |peer: &Peer| peer.keys.log_key.cosignature(&cosigned).is_some();
        let peer = self.lock().get(origin).cloned();
        match peer.filter(|peer| has_signed(peer) && self.signer.public.open(&cosigned).is_ok()) {
            Some(peer) => self.keep(Peer { ours: Some(cosigned), ..peer }),
            None => Ok(()),
        }
    }

    fn keep(&self, peer: Peer) -> Result<(), Error> {
        let origin = peer.keys.log_key.origin().to_owned();
        if self.lock().get(&origin) != Some(&peer) {
            peer.write(&self.data_dir)?;
            self.lock().insert(origin, peer);
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Peer>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_no_conflict(peer: &Peer) -> Result<(), WitnessError> {
    if peer.conflict.is_some() { Err(rewritten(&peer.keys.log_key)) } else { Ok(()) }
}

fn rewritten(log: &LogKey) -> WitnessError {
    let origin = log.origin();
    WitnessError::Refused(format!("its log {origin} no longer begins with what was cosigned, so it was rewritten"))
}
