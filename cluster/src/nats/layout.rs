//! The streams, buckets and subjects. Their names on the broker are those of the first release.
//!
//! Whatever holds a request or a result is in the broker's memory. On disk, NATS only marks a message as deleted, and
//! its replication log has another copy.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::Client;
use async_nats::jetstream::stream::StorageType::{File, Memory};
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context, kv};

use super::objects::{LargePayloads, Objects};
use super::{NatsError, streams};
use crate::transport::{Bucket, Recipient, SILENCE_TIMEOUT, Table};

/// For what is on its way between nodes.
const TRANSIT: Duration = Duration::from_secs(15 * 60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;

struct StreamSpec {
    name: &'static str,
    storage: StorageType,
    max_age: Duration,
    max_bytes: i64,
}

const REGISTRY: StreamSpec = StreamSpec::new("joulemux-nodes", Memory, SILENCE_TIMEOUT, 32 * MIB);
const WORK_QUEUES: StreamSpec = StreamSpec::new("joulemux-orders", Memory, TRANSIT, 256 * MIB);
const TABLES: [(Table, StreamSpec); 4] = [
    (Table::Descriptors, StreamSpec::new("joulemux-cards", File, TRANSIT, 256 * MIB)),
    (Table::Results, StreamSpec::new("joulemux-results", Memory, TRANSIT, 256 * MIB)),
    (Table::Ownership, StreamSpec::new("joulemux-held", File, DAY, 256 * MIB)),
    (Table::Keys, StreamSpec::new("joulemux-keys", File, DAY, GIB)),
];
const BUCKETS: [(Bucket, StreamSpec); 2] = [
    (Bucket::Requests, StreamSpec::new("joulemux-requests", Memory, DAY, 256 * MIB)),
    (Bucket::Tensors, StreamSpec::new("joulemux-tensors", File, HOUR, 16 * GIB)),
];
const LARGE_PAYLOADS: StreamSpec = StreamSpec::new("joulemux-parcels", Memory, TRANSIT, 4 * GIB);

pub(super) fn message_subject(to: Recipient<'_>) -> String {
    match to {
        Recipient::Node(node) => format!("joulemux.node.{node}"),
        Recipient::All => "joulemux.all".into(),
    }
}

pub(super) fn work_subject(node: &str) -> String {
    format!("joulemux.orders.{node}")
}

pub(super) struct BrokerLayout {
    pub(super) client: Client,
    pub(super) jetstream: Context,
    pub(super) work_queues: Stream,
    /// Each node's heartbeat, by its name.
    pub(super) registry: kv::Store,
    pub(super) tables: BTreeMap<Table, kv::Store>,
    pub(super) buckets: BTreeMap<Bucket, Objects>,
    pub(super) payloads: LargePayloads,
}

impl BrokerLayout {
    pub(super) async fn open(client: Client, replicas: usize) -> Result<Self, NatsError> {
        let jetstream = jetstream::new(client.clone());
        // The largest come last, so that on a small server it is they that shrink.
        let registry = REGISTRY.open_table(&jetstream, replicas).await?;
        let work_queues = WORK_QUEUES.open_work_queues(&jetstream, replicas).await?;
        let mut tables = BTreeMap::new();
        for (table, spec) in TABLES {
            tables.insert(table, spec.open_table(&jetstream, replicas).await?);
        }
        let mut buckets = BTreeMap::new();
        for (bucket, spec) in BUCKETS {
            buckets.insert(bucket, spec.open_objects(&jetstream, replicas).await?);
        }
        let payloads = LargePayloads::new(client.clone(), LARGE_PAYLOADS.open_objects(&jetstream, replicas).await?);
        Ok(Self { client, jetstream, work_queues, registry, tables, buckets, payloads })
    }
}

impl StreamSpec {
    const fn new(name: &'static str, storage: StorageType, max_age: Duration, max_bytes: i64) -> Self {
        Self { name, storage, max_age, max_bytes }
    }

    fn config(&self, replicas: usize) -> Config {
        Config {
            storage: self.storage,
            max_age: self.max_age,
            max_bytes: self.max_bytes,
            num_replicas: replicas,
            discard: DiscardPolicy::New,
            ..Config::default()
        }
    }

    async fn open_work_queues(&self, jetstream: &Context, replicas: usize) -> Result<Stream, NatsError> {
        let config = Config {
            name: self.name.into(),
            subjects: vec![work_subject("*")],
            retention: RetentionPolicy::WorkQueue,
            ..self.config(replicas)
        };
        streams::open(jetstream, config).await
    }

    /// `create_key_value` cannot read the account reply of NATS 2.9, so a bucket is made as its stream.
    /// Direct reads stay off, since a replica may answer them with an old row.
    async fn open_table(&self, jetstream: &Context, replicas: usize) -> Result<kv::Store, NatsError> {
        let name = self.name;
        let config = Config {
            name: format!("KV_{name}"),
            subjects: vec![format!("$KV.{name}.>")],
            max_messages_per_subject: 1,
            allow_rollup: true,
            ..self.config(replicas)
        };
        streams::open(jetstream, config).await?;
        Ok(jetstream.get_key_value(name).await?)
    }

    async fn open_objects(&self, jetstream: &Context, replicas: usize) -> Result<Objects, NatsError> {
        let name = self.name;
        let config = Config {
            name: format!("OBJ_{name}"),
            subjects: vec![format!("$O.{name}.C.>"), format!("$O.{name}.M.>")],
            allow_rollup: true,
            ..self.config(replicas)
        };
        let stream = streams::open(jetstream, config).await?;
        Ok(Objects::new(name, jetstream.get_object_store(name).await?, stream))
    }
}
