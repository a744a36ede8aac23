//! The streams, buckets and subjects. Each is made if it is missing, and otherwise left as its operator has it.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::Client;
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType, Stream};
use async_nats::jetstream::{self, Context, kv};
use joulemux_engine::{EXPIRY, Table};

use crate::objects::Objects;

/// Whatever NATS has to say of a fault.
pub(crate) type Fault = async_nats::Error;

pub(crate) const LETTERS_TO_ALL: &str = "joulemux.all";
/// For what is on its way between nodes.
const TRANSIT: Duration = Duration::from_secs(15 * 60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const TABLES: [(Table, &str, Duration); 4] = [
    (Table::Cards, "joulemux-cards", TRANSIT),
    (Table::Results, "joulemux-results", TRANSIT),
    (Table::Held, "joulemux-held", DAY),
    (Table::Keys, "joulemux-keys", DAY),
];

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
    /// Stored tensors, and the requests of held jobs.
    pub(crate) objects: Objects,
    /// Whatever is too large for a message.
    pub(crate) parcels: Objects,
}

impl Layout {
    pub(crate) async fn open(client: Client, replicas: usize) -> Result<Self, Fault> {
        let jetstream = jetstream::new(client.clone());
        let stream = |name: String, subjects: Vec<String>, max_age| Config {
            name,
            subjects,
            max_age,
            num_replicas: replicas,
            discard: DiscardPolicy::New,
            ..Config::default()
        };
        // `create_key_value` cannot read the account reply of NATS 2.9, so a bucket is made as its stream.
        // Direct reads stay off, since a replica may answer them with an old row.
        let bucket = async |name: &str, max_age, storage| {
            let config = stream(format!("KV_{name}"), vec![format!("$KV.{name}.>")], max_age);
            let config = Config { max_messages_per_subject: 1, allow_rollup: true, storage, ..config };
            jetstream.get_or_create_stream(config).await?;
            Ok::<_, Fault>(jetstream.get_key_value(name).await?)
        };
        let objects = async |name: &str, max_age| {
            let config =
                stream(format!("OBJ_{name}"), vec![format!("$O.{name}.C.>"), format!("$O.{name}.M.>")], max_age);
            let made = jetstream.get_or_create_stream(Config { allow_rollup: true, ..config }).await?;
            Ok::<_, Fault>(Objects::new(jetstream.get_object_store(name).await?, made.cached_info().config.max_age))
        };

        let queues = stream("joulemux-orders".into(), vec![orders_for("*")], TRANSIT);
        let orders = jetstream.get_or_create_stream(Config { retention: RetentionPolicy::WorkQueue, ..queues }).await?;
        let registry = bucket("joulemux-nodes", EXPIRY, StorageType::Memory).await?;
        let mut tables = HashMap::new();
        for (table, name, max_age) in TABLES {
            tables.insert(table, bucket(name, max_age, StorageType::File).await?);
        }
        let (objects, parcels) =
            (objects("joulemux-tensors", HOUR).await?, objects("joulemux-parcels", TRANSIT).await?);
        Ok(Self { client, jetstream, orders, registry, tables, objects, parcels })
    }
}
