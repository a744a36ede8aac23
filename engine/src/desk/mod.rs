//! Jobs that outlive their request: polling, cancelling, retries and transcripts.
