//! A node's work queue. An order is acknowledged only after its outcome is committed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use joulemux_engine::Node;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::layout::{self, Fault, Layout};

/// An order is delivered again if its node has said nothing of it for this long.
const ACK_WAIT: Duration = Duration::from_secs(10);
const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
const MAX_UNACKNOWLEDGED: i64 = 1000;
/// The queue of a node that never comes back is removed after this.
const QUEUE_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Queue {
    orders: pull::Stream,
    /// Orders up to this number were already waiting when the queue was opened, and may no longer be wanted.
    last_old: u64,
}

impl Queue {
    pub(crate) async fn open(layout: &Layout, node: &str) -> Result<Self, Fault> {
        let config = pull::Config {
            durable_name: Some(node.into()),
            filter_subject: layout::orders_for(node),
            ack_wait: ACK_WAIT,
            max_ack_pending: MAX_UNACKNOWLEDGED,
            inactive_threshold: QUEUE_LIFETIME,
            ..pull::Config::default()
        };
        let consumer: PullConsumer = layout.orders.get_or_create_consumer(node, config).await?;
        Ok(Self { orders: consumer.messages().await?, last_old: layout.orders.cached_info().state.last_sequence })
    }

    /// The attempts go on when this ends.
    pub(crate) async fn serve(mut self, layout: &Arc<Layout>, node: &Arc<Node>) -> Result<Infallible, Fault> {
        loop {
            let order = self.orders.next().await.ok_or("the node's queue was removed")??;
            let is_fresh = order.info().is_ok_and(|info| info.delivered == 1 && info.stream_sequence > self.last_old);
            tokio::spawn(host(Arc::clone(layout), Arc::clone(node), order, is_fresh));
        }
    }
}

async fn host(layout: Arc<Layout>, node: Arc<Node>, order: Message, is_fresh: bool) -> Result<(), Fault> {
    let mut hosting = std::pin::pin!(async {
        if let Some(contents) = layout.unwrap(&order.payload).await? {
            // An order that made the node panic would do so again, and the panic has been printed.
            let _ = spawn_blocking(move || node.host(contents, is_fresh)).await;
        }
        Ok::<_, Fault>(())
    });
    loop {
        match timeout(PROGRESS_PERIOD, &mut hosting).await {
            Ok(hosted) => break hosted?,
            Err(_) => drop(timeout(PROGRESS_PERIOD, order.ack_with(AckKind::Progress)).await),
        }
    }
    // The parcel goes even if the acknowledgement is lost: an order without its parcel is dropped when it comes again.
    let acknowledged = timeout(ACK_WAIT, order.ack()).await;
    layout.discard(&order.payload).await?;
    acknowledged?
}
