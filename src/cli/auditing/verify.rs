//! `joulemux verify`.

use std::path::PathBuf;

use anyhow::Result;
use joulemux_engine::{CheckedReceipt, verify_receipt};
use joulemux_receipts::Trust;
use serde_json::json;

use crate::cli::settings::Settings;
use crate::cli::{print, read, report};

const LIMITS: &str = "A receipt shows that the holder of the key made and logged this claim. It does not show that the
joules, the clock, the device or the route are as claimed, or that every job was logged.";

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A receipt, or a job response that holds one
    file: PathBuf,
    /// A folder written by `joulemux keys export`
    #[arg(long, value_name = "DIR")]
    trust: PathBuf,
    /// Also check that this .npy file or transcript is the job's output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    let (trust, output) = (Trust::load(&args.trust)?, args.output.as_deref().map(read).transpose()?);
    let checked = verify_receipt(&read(&args.file)?, &trust, output.as_deref());
    if settings.json
        && let Err(error) = &checked
    {
        print(json!({"verified": false, "error": error.to_string()}))?;
    }
    let CheckedReceipt { receipt, output_checked } = checked?;
    if settings.json {
        return print(json!({
            "verified": true,
            "output_checked": output_checked,
            "key_id": receipt.key_id,
            "origin": receipt.origin,
            "log_index": receipt.log_index,
            "predicate": receipt.predicate,
        }));
    }
    let output = if output_checked { "matches the receipt" } else { "not checked; pass --output FILE" };
    let mut rows = vec![
        vec!["signed by".into(), receipt.key_id],
        vec!["logged".into(), format!("as entry {} of {} in {}", receipt.log_index, receipt.tree_size, receipt.origin)],
        vec!["output".into(), output.into()],
        vec![
            "claims".into(),
            format!(
                "{}, finished {}",
                report::text(&receipt.predicate["op"]),
                report::text(&receipt.predicate["finished_at"])
            ),
        ],
    ];
    rows.extend(
        receipt
            .predicate
            .get("nonce")
            .filter(|nonce| !nonce.is_null())
            .map(|nonce| vec!["nonce".into(), report::text(nonce)]),
    );
    rows.extend(report::job_rows(&receipt.predicate));
    print(format!("The receipt is valid.\n\n{}\n\n{LIMITS}", report::table(&rows)))
}
