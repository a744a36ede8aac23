//! The state that a node's coordinators, its worker and its background tasks share.

use std::sync::Arc;

use crate::leftovers::Leftovers;
use crate::machine::LocalMachine;
use crate::network::Network;
use crate::ownership::OwnershipTable;
use crate::results::ResultTable;
use crate::transfers::TensorTransfers;

pub(crate) struct NodeContext {
    pub(crate) network: Arc<Network>,
    pub(crate) machine: Arc<dyn LocalMachine>,
    pub(crate) leftovers: Arc<Leftovers>,
    pub(crate) transfers: Arc<TensorTransfers>,
    pub(crate) results: ResultTable,
    pub(crate) ownership: OwnershipTable,
}

impl NodeContext {
    pub(crate) fn new(network: Network, machine: Arc<dyn LocalMachine>) -> Arc<Self> {
        let network = Arc::new(network);
        let leftovers = Arc::new(Leftovers::new(&network.clock));
        let transfers = Arc::new(TensorTransfers::new(&network, &machine, &leftovers));
        let results = ResultTable::new(&network, &transfers, &leftovers);
        let ownership = OwnershipTable::new(&network, &transfers, &leftovers);
        Arc::new(Self { network, machine, leftovers, transfers, results, ownership })
    }
}
