//! Taking up the asynchronous jobs of nodes that have gone.

use super::held::Hold;
use super::{Bucket, Node, Table, Unreachable};
use crate::JobError;

impl Node {
    /// Stops answering for the jobs that others took while this node was away.
    pub(super) fn let_go(&self) -> Result<(), Unreachable> {
        let nodes = self.nodes();
        for Hold { id, record, .. } in nodes.network()?.rows(Table::Held)?.into_iter().filter_map(Hold::of) {
            if record.owner != nodes.name && (record.has_ended || nodes.peers.is_live(&record.owner)) {
                self.desk.hurry(&record.caller, &id);
            }
        }
        Ok(())
    }

    /// Adopts each job whose owner has gone, and keeps this node's own jobs ready for adoption.
    pub(super) fn sweep(&self) -> Result<(), Unreachable> {
        let nodes = self.nodes();
        let holds = nodes.network()?.rows(Table::Held)?.into_iter().filter_map(Hold::of);
        for hold in holds.filter(|hold| !hold.record.has_ended) {
            let (id, is_own) = (hold.id.clone(), hold.record.owner == nodes.name);
            if !nodes.peers.is_settled() || nodes.guests.is_closed() {
                break;
            }
            match self.desk.has_ended(&hold.record.caller, &id) {
                Some(true) if is_own => nodes.release(&id),
                Some(false) if is_own => self.refresh(&hold),
                // It takes the record when its turn comes.
                Some(_) => {}
                None if !is_own && nodes.peers.is_live(&hold.record.owner) => {}
                None => match self.adopt(hold) {
                    Ok(true) => tracing::info!(job_id = id, "adopted a job whose node has gone"),
                    Ok(false) => {}
                    Err(error) => tracing::info!(job_id = id, code = error.code, "left a job for its own node"),
                },
            }
        }
        Ok(())
    }

    fn refresh(&self, Hold { id, record, .. }: &Hold) {
        let json = || self.desk.queued_request(id).map_err(|error| Unreachable(error.detail));
        if let Err(error) = self.nodes().share_inputs(self.desk.engine(), record, &json) {
            tracing::debug!(job_id = id, %error, "no other node can take this job over");
        }
        // Its inputs may have been removed just before they were sent again.
        if self.desk.has_ended(&record.caller, id) != Some(false) {
            self.nodes().release(id);
        }
    }

    /// A job that cannot run without its node, such as one that is pinned there, stays that node's.
    fn adopt(&self, mut hold: Hold) -> Result<bool, JobError> {
        let (nodes, unavailable) = (self.nodes(), |Unreachable(cause)| JobError::new(ErrorCode::Unavailable, cause));
        let json = nodes.network().and_then(|network| network.get_object(Bucket::Requests, &hold.id));
        let json =
            json.map_err(unavailable)?.ok_or_else(|| JobError::new(ErrorCode::NotFound, "the broker lacks the request"))?;
        let (id, record) = (hold.id.clone(), &hold.record);
        let (home, caller, seed, key) = (record.home.clone(), record.caller.clone(), record.seed, record.key);
        let request = || {
            let request = self.desk.engine().parse_seeded(&json, seed)?.accepted_on(&home);
            Ok::<_, JobError>(request.with_id(id.clone()).with_caller(caller.clone()))
        };
        self.desk.route(request()?)?;
        hold.record.was_adopted = true;
        let earlier_owner = std::mem::replace(&mut hold.record.owner, nodes.name.clone());
        if !nodes.rewrite(&mut hold).map_err(unavailable)? {
            return Ok(false);
        }
        self.desk.adopt(request()?, &json, key, &home).map(|()| true).inspect_err(|_| {
            hold.record.owner = earlier_owner;
            // If this fails too, the next sweep finds the record and tries again.
            let _ = nodes.rewrite(&mut hold);
        })
    }
}
