//! Runs joulemux jobs: admission, calibration, routing, metering and receipts.
