//! What SIGHUP reads again: the tokens, the certificate and the list of models.

use std::path::PathBuf;
use std::sync::Arc;

use joulemux_engine::Engine;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::options::{AccessFiles, read_models};
use crate::cli::progress;
use crate::http::Access;

pub(super) async fn access(mut hangups: Signal, files: AccessFiles, updates: watch::Sender<Access>) {
    while files.has_secrets() && hangups.recv().await.is_some() {
        match files.read() {
            Ok(access) => {
                updates.send_replace(access);
                tracing::info!("reloaded the tokens and the certificate");
            }
            Err(error) => tracing::error!("the old tokens and certificate stay in use: {error:#}"),
        }
    }
    // The listener goes on reading the rules from this channel.
    updates.closed().await;
}

/// It has signals of its own, so that a long download never delays the removal of a token.
pub(super) async fn models(mut hangups: Signal, file: Option<PathBuf>, engine: Arc<Engine>) {
    while hangups.recv().await.is_some() {
        let Some(file) = &file else {
            tracing::info!("the models stay as they are, since no config file lists them");
            continue;
        };
        match read_models(file) {
            Ok(names) => {
                let engine = Arc::clone(&engine);
                // A panic there has already been printed.
                _ = spawn_blocking(move || engine.reload_models(&names, &progress::reporter())).await;
                tracing::info!("the list of models has been applied");
            }
            Err(error) => tracing::error!("the models stay as they are: {error:#}"),
        }
    }
}
