//! Cosigning other nodes' checkpoints. A log's first key is believed, and from then on the log may only grow.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{LogKey, LogSigner, note_body};
use crate::identity::LogIdentity;
use crate::merkle::Hash;
use crate::peers::PeerRecord;
use crate::signed::SignedMessage;
use crate::{Error, Log, LogReader, PublicKeys, consistency, cosignature};

/// A node's keys, signed by its log key, so that no other node can add to them.
#[derive(Serialize, Deserialize)]
pub struct SignedKeys(SignedMessage<LogIdentity>);

impl SignedKeys {
    /// The name of the log that it claims to be from.
    pub fn origin(&self) -> &str {
        self.0.unverified().log_key.origin()
    }
}

/// A witness's request for a log's latest checkpoint.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsistencyRequest {
    /// The size at which it last cosigned.
    old_size: u64,
    /// Without it, anyone could pass an old answer off as a rollback.
    nonce: [u8; 16],
}

/// The answer to a [`ConsistencyRequest`].
#[derive(Serialize, Deserialize)]
pub struct ConsistencyResponse(SignedMessage<ConsistencyProof>);

#[derive(Serialize, Deserialize)]
struct ConsistencyProof {
    challenge: ConsistencyRequest,
    checkpoint: String,
    proof: Vec<Hash>,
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
    peers: Mutex<BTreeMap<String, PeerRecord>>,
    /// Held from reading a peer until its change is on disk, which readers need not wait for.
    changing: Mutex<()>,
}

impl Witness {
    /// Only one process at a time may do this for a log.
    pub fn open(log: &Log) -> Result<Self, Error> {
        let data_dir = log.reader().data_dir().to_owned();
        let peers =
            PeerRecord::read_all_checked(&data_dir)?.into_iter().map(|peer| (peer.keys.log_key.origin().into(), peer));
        Ok(Self { peers: Mutex::new(peers.collect()), changing: Mutex::default(), signer: log.log_signer(), data_dir })
    }

    /// This node's keys, for the others to [`meet`](Self::meet).
    pub fn introduce(&self, own: &PublicKeys) -> SignedKeys {
        SignedKeys(SignedMessage::new(own.own.clone(), &self.signer))
    }

    /// Remembers a peer's keys, unless they contradict those that it had before, or its log has been rewritten.
    pub fn meet(&self, SignedKeys(signed): &SignedKeys) -> Result<(), WitnessError> {
        let keys = signed.verify(&signed.unverified().log_key).ok_or_else(|| unsigned("its keys are"))?.clone();
        let origin = keys.log_key.origin();
        if origin == self.signer.public.origin() {
            return Err(WitnessError::Refused("its data folder is a copy of this node's; give it an empty one".into()));
        }
        let _changing = self.changing.lock();
        let peer = self.lock().get(origin).cloned().unwrap_or_else(|| PeerRecord::new(keys.clone()));
        if !keys.follows(&peer.keys) {
            return Err(WitnessError::Refused(format!("its keys do not follow from those that {origin} had before")));
        }
        check_no_conflict(&peer)?;
        Ok(self.save(PeerRecord { keys, ..peer })?)
    }

    /// `own`, with the keys of every node that has been met.
    pub fn all_keys(&self, own: &PublicKeys) -> PublicKeys {
        PublicKeys { own: own.own.clone(), peers: self.lock().values().map(|peer| peer.keys.clone()).collect() }
    }

    /// What to ask of a peer that announces `checkpoint`, unless that very one has been cosigned.
    pub fn challenge(&self, origin: &str, checkpoint: &str) -> Option<ConsistencyRequest> {
        let peers = self.lock();
        let peer = peers.get(origin)?;
        if peer.cosigned.last().is_some_and(|last| note_body(last) == note_body(checkpoint)) {
            return None;
        }
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).ok()?;
        Some(ConsistencyRequest { old_size: peer.cosigned_head().map_or(0, |head| head.size), nonce })
    }

    /// Answers another node's challenge from this node's own log.
    pub fn prove(&self, log: &LogReader, challenge: ConsistencyRequest) -> Result<ConsistencyResponse, Error> {
        let latest = log.store().latest_checkpoint()?;
        let proof = log.store().consistency_proof(challenge.old_size, latest.head.size)?;
        Ok(ConsistencyResponse(SignedMessage::new(
            ConsistencyProof { challenge, checkpoint: latest.note, proof },
            &self.signer,
        )))
    }

    /// Returns the checkpoint with this node's cosignature. One that does not extend the last is kept as
    /// evidence, and that log is never cosigned again. `challenge` must be the latest for this log.
    pub fn cosign(
        &self,
        origin: &str,
        challenge: ConsistencyRequest,
        answer: &ConsistencyResponse,
    ) -> Result<String, WitnessError> {
        let _changing = self.changing.lock();
        let unknown = || WitnessError::Refused(format!("the keys of {origin} are not known"));
        let mut peer = self.lock().get(origin).cloned().ok_or_else(unknown)?;
        check_no_conflict(&peer)?;
        let log_key = peer.keys.log_key.clone();
        let response = answer.0.verify(&log_key).filter(|response| response.challenge == challenge);
        let ConsistencyProof { checkpoint, proof, .. } = response.ok_or_else(|| unsigned("its proof is"))?;
        let head = log_key
            .open(checkpoint)
            .map_err(|cause| WitnessError::Refused(format!("its checkpoint is not sound: {cause}")))?;
        if peer.cosigned_head().is_some_and(|old| !consistency::verify(old, head, proof)) {
            self.save(PeerRecord { conflict: Some(checkpoint.clone()), ..peer })?;
            return Err(rewritten(&log_key));
        }
        let now_s = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let cosigned = format!("{checkpoint}{}", cosignature::sign(&self.signer, checkpoint, now_s));
        peer.add_cosigned(cosigned.clone());
        self.save(peer)?;
        Ok(cosigned)
    }

    /// Keeps a checkpoint of this node's own log, if the peer has cosigned it.
    pub fn accept(&self, origin: &str, cosigned: String) -> Result<(), Error> {
        let _changing = self.changing.lock();
        let Some(peer) = self.lock().get(origin).cloned() else { return Ok(()) };
        if cosignature::find(&peer.keys.log_key, &cosigned).is_none() || self.signer.public.open(&cosigned).is_err() {
            return Ok(());
        }
        self.save(PeerRecord { ours: Some(cosigned), ..peer })
    }

    fn save(&self, peer: PeerRecord) -> Result<(), Error> {
        let origin = peer.keys.log_key.origin().to_owned();
        if self.lock().get(&origin) != Some(&peer) {
            peer.write(&self.data_dir)?;
            self.lock().insert(origin, peer);
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, PeerRecord>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_no_conflict(peer: &PeerRecord) -> Result<(), WitnessError> {
    if peer.conflict.is_some() { Err(rewritten(&peer.keys.log_key)) } else { Ok(()) }
}

fn unsigned(what: &str) -> WitnessError {
    WitnessError::Refused(format!("{what} not signed by the log that it names"))
}

fn rewritten(log: &LogKey) -> WitnessError {
    let origin = log.origin();
    WitnessError::Refused(format!("its log {origin} no longer begins with what was cosigned, so it was rewritten"))
}
