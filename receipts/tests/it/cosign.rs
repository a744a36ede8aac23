//! Sigstore's own verifier as an independent check of the format.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use crate::{OUTPUT, TestLog, edits, files_in};

/// What cosign 3.0.4 accepts and `verify` does not. docs/receipts.md lists the same edits.
const UNNOTICED: &[&str] = &[
    // Unsigned copies of what cosign takes from the checkpoint, the leaf or its own arguments.
    "change proof/logIndex",
    "remove logIndex from proof",
    "change proof/rootHash",
    "remove rootHash from proof",
    "change proof/treeSize",
    "remove treeSize from proof",
    "change entry/kindVersion/kind",
    "write dsse in entry/kindVersion/kind",
    "remove kind from entry/kindVersion",
    "change entry/kindVersion/version",
    "write 0.0.1 in entry/kindVersion/version",
    "remove version from entry/kindVersion",
    "change verificationMaterial/publicKey/hint",
    "remove hint from verificationMaterial/publicKey",
    "remove keyid from dsseEnvelope/signatures/0",
    // Additions that it does not rely on.
    "add integratedTime to entry",
    "add a timestamp to verificationMaterial",
    "add an unknown log to verificationMaterial/tlogEntries",
    "repeat the signature in proof/checkpoint/envelope",
    // Other spellings.
    "write application/vnd.dev.sigstore.bundle+json;version=0.2 in mediaType",
    "unquote entry/logIndex",
    "use URL-safe base64 in proof/rootHash",
    "use a snake_case key",
];

struct Cosign<'a> {
    node: &'a TestLog,
    /// Stands in for the network, so that an attempt to go online fails the test.
    proxy: TcpListener,
}

impl<'a> Cosign<'a> {
    fn find(node: &'a TestLog) -> Option<Self> {
        if let Err(error) = Command::new("cosign").arg("version").output() {
            joulemux_testing::skip("cosign", format_args!("cosign cannot be run from PATH ({error})"));
            return None;
        }
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        proxy.set_nonblocking(true).unwrap();
        Some(Self { node, proxy })
    }

    fn run(&self, bundle: &str, output: &[u8]) -> Output {
        self.run_with(Path::new("trust/receipt.pem"), bundle, output)
    }

    fn run_with(&self, key: &Path, bundle: &str, output: &[u8]) -> Output {
        fs::write(self.node.path("receipt.sigstore.json"), bundle).unwrap();
        fs::write(self.node.path("output.npy"), output).unwrap();
        let proxy = format!("http://{}", self.proxy.local_addr().unwrap());
        let result = Command::new("cosign")
            .args(["verify-blob-attestation", "--key"])
            .arg(key)
            // Without this, cosign would fetch Sigstore's public trusted root.
            .args(["--trusted-root", "trust/trusted_root.json"])
            .args(["--bundle", "receipt.sigstore.json", "--type", "urn:joulemux:receipt:v1"])
            .arg("output.npy")
            .current_dir(self.node.root.path())
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap_or_default())
            .env("HOME", self.node.root.path())
            .envs([("HTTP_PROXY", &proxy), ("HTTPS_PROXY", &proxy)])
            .output()
            .unwrap();
        let connection = self.proxy.accept();
        assert!(connection.is_err_and(|error| error.kind() == ErrorKind::WouldBlock), "cosign tried to go online");
        result
    }

    fn assert_accepts(&self, bundle: &str) {
        let result = self.run(bundle, OUTPUT);
        assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
    }
}

#[test]
fn cosign_accepts_a_receipt_only_with_its_output() {
    let node = TestLog::new();
    let Some(cosign) = Cosign::find(&node) else { return };
    // The first entry has index 0 and an empty proof, which protobuf treats as absent.
    for id in 0..4 {
        cosign.assert_accepts(&node.append(id));
    }
    let result = cosign.run(&node.append("last"), b"the bytes of an output filE");
    let message = String::from_utf8_lossy(&result.stderr);
    assert!(!result.status.success() && message.contains("digest"), "{message}");
}

#[test]
fn cosign_accepts_a_receipt_from_before_a_rotation_with_its_own_key() {
    let mut node = TestLog::new();
    let old = node.append("old");
    fs::remove_dir_all(node.path("trust")).unwrap();
    node.rotate();
    let Some(cosign) = Cosign::find(&node) else { return };
    cosign.assert_accepts(&node.append("new"));

    let keys =
        files_in(&node.path("trust")).into_iter().filter(|name| name.starts_with("keys/") && name.ends_with(".pem"));
    let accepts = |key: &String| cosign.run_with(&Path::new("trust").join(key), &old, OUTPUT).status.success();
    assert_eq!(keys.filter(accepts).count(), 1);
    assert!(!cosign.run(&old, OUTPUT).status.success());
}

#[test]
fn cosign_rejects_every_edit_but_the_documented_ones() {
    let node = TestLog::new();
    let Some(cosign) = Cosign::find(&node) else { return };
    let (bundle, other) = node.two_bundles();
    cosign.assert_accepts(&format!("{bundle:#}"));
    cosign.assert_accepts(&edits::cosigned(&bundle).json);

    let edits = edits::of_content(&bundle, &other).into_iter().chain(edits::of_spelling(&bundle));
    let surprises: Vec<_> = edits
        .filter(|edit| !UNNOTICED.contains(&edit.name.as_str()))
        .filter(|edit| cosign.run(&edit.json, OUTPUT).status.success())
        .map(|edit| edit.name)
        .collect();
    assert!(surprises.is_empty(), "cosign accepted {surprises:#?}");
}
