//! What clients may take of the service. The job service has its own limits on jobs and tensors.

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) body_bytes: u64,
    /// For all large requests and answers together.
    pub(crate) body_memory_bytes: u64,
    pub(crate) json_depth: u64,
    pub(crate) connections: u64,
    /// Each request being worked on holds a thread.
    pub(crate) requests: u64,
    /// How far a client may fall behind in sending or reading.
    pub(crate) client_timeout_s: u64,
    pub(crate) drain_timeout_s: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 512 << 20,
            body_memory_bytes: 1 << 30,
            json_depth: 64,
            connections: 1024,
            requests: 256,
            client_timeout_s: 30,
            drain_timeout_s: 30,
        }
    }
}
