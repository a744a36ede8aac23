//! A node's work queue. A work item is acknowledged only after its outcome is committed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::NatsError;
use super::layout::{self, BrokerLayout};
use crate::node::Node;
use crate::transport::Delivery;

/// A work item is delivered again if its node has said nothing of it for this long.
const ACK_WAIT: Duration = Duration::from_secs(10);
const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
const MAX_UNACKNOWLEDGED: i64 = 1000;
/// The queue of a node that never comes back is removed after this.
const QUEUE_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub(super) struct WorkQueue {
    items: pull::Stream,
    /// Items up to this number were already waiting when the queue was opened, and may no longer be wanted.
    last_old_sequence: u64,
}

impl WorkQueue {
    pub(super) async fn open(layout: &BrokerLayout, node: &str) -> Result<Self, NatsError> {
        let config = pull::Config {
            durable_name: Some(node.into()),
            filter_subject: layout::work_subject(node),
            ack_wait: ACK_WAIT,
            max_ack_pending: MAX_UNACKNOWLEDGED,
            inactive_threshold: QUEUE_LIFETIME,
            ..pull::Config::default()
        };
        let consumer: PullConsumer = layout.work_queues.get_or_create_consumer(node, config).await?;
        let last_old_sequence = layout.work_queues.cached_info().state.last_sequence;
        Ok(Self { items: consumer.messages().await?, last_old_sequence })
    }

    /// The attempts go on when this ends.
    pub(super) async fn serve(mut self, layout: &Arc<BrokerLayout>, node: &Arc<Node>) -> Result<Infallible, NatsError> {
        loop {
            let item = self.items.next().await.ok_or("the node's queue was removed")??;
            let delivery = match item.info() {
                Ok(info) if info.delivered == 1 && info.stream_sequence > self.last_old_sequence => Delivery::Fresh,
                _ => Delivery::PossiblyStale,
            };
            tokio::spawn(run_and_acknowledge(Arc::clone(layout), Arc::clone(node), item, delivery));
        }
    }
}

async fn run_and_acknowledge(
    layout: Arc<BrokerLayout>,
    node: Arc<Node>,
    item: Message,
    delivery: Delivery,
) -> Result<(), NatsError> {
    let mut running = std::pin::pin!(async {
        if let Some(bytes) = layout.payloads.resolve(&item.payload).await? {
            // An item that made the node panic would do so again, and the panic has been printed.
            let _ = spawn_blocking(move || node.run_work_item(bytes, delivery)).await;
        }
        Ok::<_, NatsError>(())
    });
    loop {
        if let Ok(result) = timeout(PROGRESS_PERIOD, &mut running).await {
            break result?;
        }
        // If this is lost, the item is delivered again, and the node sees that it is running it.
        let _ = timeout(PROGRESS_PERIOD, item.ack_with(AckKind::Progress)).await;
    }
    // The payload goes even if the acknowledgement is lost: an item without its payload is dropped when it comes again.
    let acknowledged = timeout(ACK_WAIT, item.ack()).await;
    layout.payloads.discard(&item.payload).await?;
    acknowledged?
}
