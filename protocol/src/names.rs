//! The names of operations, fabrics and nodes.

use std::fmt;

use joulemux_kernels::FabricKind;
use joulemux_scheduler::split_node;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_NODE_NAME_BYTES: usize = 63;

/// What a job computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    /// A product of two matrices.
    Gemm,
    /// A softmax over the last axis.
    Softmax,
    /// A generation by a language model.
    #[default]
    Decode,
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Whether `name` is a kind of fabric, or could be the id of one.
pub fn is_fabric_name(name: &str) -> bool {
    let index = name.split_once(':').and_then(|(_, index)| index.parse().ok());
    FabricKind::ALL.into_iter().any(|kind| name == index.map_or(kind.to_string(), |index| kind.fabric_id(index)))
}

/// The same, with `NODE/` before it or not. Either half may then be `*`.
pub fn is_cluster_fabric_name(name: &str) -> bool {
    match split_node(name) {
        (Some(node), fabric) => (node == "*" || is_node_name(node)) && (fabric == "*" || is_fabric_name(fabric)),
        (None, fabric) => is_fabric_name(fabric),
    }
}

/// Whether `name` can be a node's. It goes into fabric ids, subjects and keys.
pub fn is_node_name(name: &str) -> bool {
    (1..=MAX_NODE_NAME_BYTES).contains(&name.len())
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
