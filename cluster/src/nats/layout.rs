//! The streams, buckets and subjects.
//!
//! Whatever holds a request or a result is in the broker's memory. On disk, NATS only marks a message as deleted, and
//! its replication log has another copy.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::Client;
use async_nats::jetstream::stream::StorageType::{File, Memory};
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context, kv};
use joulemux_engine::{Bucket, EXPIRY, Table};

use crate::objects::Objects;
use crate::streams;

/// Whatever NATS has to say of a fault.
pub(crate) type Fault = async_nats::Error;

pub(crate) const LETTERS_TO_ALL: &str = "joulemux.all";
/// For what is on its way between nodes.
const TRANSIT: Duration = Duration::from_secs(15 * 60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;

/// A stream's name, its storage, how long it keeps a message, and its size limit in bytes.
type Plan = (&'static str, StorageType, Duration, i64);

const REGISTRY: Plan = ("joulemux-nodes", Memory, EXPIRY, 32 * MIB);
const ORDERS: Plan = ("joulemux-orders", Memory, TRANSIT, 256 * MIB);
const TABLES: [(Table, Plan); 4] = [
    (Table::Cards, ("joulemux-cards", File, TRANSIT, 256 * MIB)),
    (Table::Results, ("joulemux-results", Memory, TRANSIT, 256 * MIB)),
    (Table::Held, ("joulemux-held", File, DAY, 256 * MIB)),
    (Table::Keys, ("joulemux-keys", File, DAY, GIB)),
];
const BUCKETS: [(Bucket, Plan); 2] = [
    (Bucket::Requests, ("joulemux-requests", Memory, DAY, 256 * MIB)),
    (Bucket::Tensors, ("joulemux-tensors", File, HOUR, 16 * GIB)),
];
const PARCELS: Plan = ("joulemux-parcels", Memory, TRANSIT, 4 * GIB);

pub(crate) fn letters_to(node: &str) -> String {
    format!("joulemux.node.{node}")
}

pub(crate) fn orders_for(node: &str) -> String {
    format!("joulemux.orders.{node}")
}

pub(crate) struct Layout {
    pub(crate) client: Client,
    pub(crate) jetstream: Context,
    pub(crate) orders: Stream,
    /// Each node's pulse, by its name.
    pub(crate) registry: kv::Store,
    pub(crate) tables: HashMap<Table, kv::Store>,
    pub(crate) buckets: HashMap<Bucket, Objects>,
    /// Whatever is too large for a message.
    pub(crate) parcels: Objects,
}

impl Layout {
    pub(crate) async fn open(client: Client, replicas: usize) -> Result<Self, Fault> {
        let jetstream = jetstream::new(client.clone());
        let stream = |name: String, subjects: Vec<String>, (_, storage, max_age, max_bytes): Plan| Config {
            name,
            subjects,
            storage,
            max_age,
            max_bytes,
            num_replicas: replicas,
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        // `create_key_value` cannot read the account reply of NATS 2.9, so a bucket is made as its stream.
        // Direct reads stay off, since a replica may answer them with an old row.
        let table = async |plan @ (name, ..): Plan| {
            let config = stream(format!("KV_{name}"), vec![format!("$KV.{name}.>")], plan);
            streams::open(&jetstream, Config { max_messages_per_subject: 1, allow_rollup: true, ..config }).await?;
            Ok::<_, Fault>(jetstream.get_key_value(name).await?)
        };
        let objects = async |plan @ (name, ..): Plan| {
            let config = stream(format!("OBJ_{name}"), vec![format!("$O.{name}.C.>"), format!("$O.{name}.M.>")], plan);
            let made = streams::open(&jetstream, Config { allow_rollup: true, ..config }).await?;
            Ok::<_, Fault>(Objects::new(name, jetstream.get_object_store(name).await?, made))
        };

        // The largest come last, so that on a small server it is they that shrink.
        let registry = table(REGISTRY).await?;
        let queues = stream(ORDERS.0.into(), vec![orders_for("*")], ORDERS);
        let orders = streams::open(&jetstream, Config { retention: RetentionPolicy::WorkQueue, ..queues }).await?;
        let (mut tables, mut buckets) = (HashMap::new(), HashMap::new());
        for (which, plan) in TABLES {
            tables.insert(which, table(plan).await?);
        }
        for (which, plan) in BUCKETS {
            buckets.insert(which, objects(plan).await?);
        }
        let parcels = objects(PARCELS).await?;
        Ok(Self { client, jetstream, orders, registry, tables, buckets, parcels })
    }
}
