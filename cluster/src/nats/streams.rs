//! Making a stream with a size limit that its server has room for.

use async_nats::jetstream::context::{CreateStreamError, CreateStreamErrorKind, GetStreamErrorKind};
use async_nats::jetstream::stream::{Config, DeleteMessageErrorKind, RawMessageErrorKind, Stream};
use async_nats::jetstream::{Context, ErrorCode};

use super::NatsError;

const MIN_BYTES: i64 = 1 << 20;

/// A stream that has a size limit is left as its operator has it. One without gets a limit, and is made afresh if it is
/// on the wrong storage, which NATS cannot change.
pub(super) async fn open(jetstream: &Context, wanted: Config) -> Result<Stream, NatsError> {
    let existing = match jetstream.get_stream(&wanted.name).await {
        Ok(stream) if stream.cached_info().config.max_bytes > 0 => return Ok(stream),
        Ok(stream) if stream.cached_info().config.storage == wanted.storage => Some(stream.cached_info().clone()),
        Ok(_) => {
            jetstream.delete_stream(&wanted.name).await?;
            None
        }
        Err(error) => match error.kind() {
            GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND => None,
            _ => return Err(error.into()),
        },
    };
    // A limit under what a stream holds would drop its oldest messages.
    let min_bytes = existing.as_ref().map_or(0, |info| info.state.bytes as i64).max(MIN_BYTES);
    let mut max_bytes = wanted.max_bytes.max(min_bytes);
    let is_new = existing.is_none();
    let config = existing.map_or(wanted, |info| info.config);

    // The server reserves a stream's whole limit, and does not say how much it has. Asking for twice the limit first
    // leaves at least as much again for the streams that follow.
    loop {
        let doubled = Config { max_bytes: 2 * max_bytes, ..config.clone() };
        let refusal = if is_new {
            jetstream.create_stream(doubled).await.err()
        } else {
            jetstream.update_stream(doubled).await.err()
        };
        match refusal {
            None => break,
            Some(error) if is_too_large(&error) && max_bytes / 2 >= min_bytes => max_bytes /= 2,
            Some(error) => return Err(format!("the stream {} cannot be made: {error}", config.name).into()),
        }
    }
    jetstream.update_stream(Config { max_bytes, ..config.clone() }).await?;
    Ok(jetstream.get_stream(&config.name).await?)
}

/// A NATS cluster has one code for servers that are full and servers that are away, and only its words tell which.
fn is_too_large(error: &CreateStreamError) -> bool {
    let CreateStreamErrorKind::JetStream(cause) = error.kind() else { return false };
    cause.error_code() == ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED || cause.to_string().contains("insufficient")
}

/// Succeeds only if the message is gone.
pub(super) async fn delete_message(stream: &Stream, sequence: u64) -> Result<(), NatsError> {
    let fault: NatsError = match stream.delete_message(sequence).await {
        Ok(true) => return Ok(()),
        Ok(false) => "the message was not deleted".into(),
        Err(error) if matches!(error.kind(), DeleteMessageErrorKind::JetStream(_)) => error.into(),
        Err(error) => return Err(error.into()),
    };
    // Which error a missing message gives depends on the server's version, and some of them also mean other faults.
    match stream.get_raw_message(sequence).await {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(()),
        _ => Err(fault),
    }
}
