//! What a slow load reports.

/// How far a download or a conversion has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// Such as "downloading model.safetensors".
    pub task: &'a str,
    /// Equal to `total_bytes` in the task's last report.
    pub done_bytes: u64,
    /// The task's size.
    pub total_bytes: u64,
}
