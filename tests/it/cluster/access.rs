//! Being let in by the broker, and the settings for that.

use std::fs;

use super::{Nats, machines};
use crate::operators::make_certificate;
use crate::support::{Machine, Service, gemm, need_program, wait_until};

/// Waits until the node has joined, or is disconnected for this cause.
#[track_caller]
fn wait_for_membership(service: &Service, cause: Option<&str>) {
    wait_until(cause.unwrap_or("the node to join"), || {
        let cluster = service.get_json("/v1/fabrics")["cluster"].take();
        match cause {
            Some(cause) => cluster["reason"].to_string().contains(cause),
            None => cluster["joined"] == true,
        }
    });
}

fn serve_as_a(nats: &Nats, machine: &Machine, credentials: &str) -> Service {
    machine.serve(&format!("--nats nats://{credentials}127.0.0.1:{} --node a --no-idle-calibration", nats.port))
}

#[test]
fn wrong_settings_are_refused_by_name() {
    let machine = Machine::without_drivers();
    fs::write(machine.path("empty"), "").unwrap();
    for (flags, cause) in [
        ("--nats nats://127.0.0.1:1", "both --nats URL and --node NAME"),
        ("--node a", "both --nats URL and --node NAME"),
        ("--nats nats://127.0.0.1:1 --node a.b", "--node is `a.b`"),
        ("--nats http://user:secret@127.0.0.1:1 --node a", "expected nats://HOST:PORT"),
        ("--nats nats://127.0.0.1:1 --node a --nats-creds absent", "cannot read absent"),
        ("--nats nats://127.0.0.1:1 --node a --nats-creds empty", "not a NATS credentials file"),
        ("--nats nats://127.0.0.1:1 --node a --nats-nkey empty", "no user's NKey seed"),
        ("--nats nats://127.0.0.1:1 --node a --nats-ca empty", "not a PEM file"),
        ("--nats nats://127.0.0.1:1 --node a --nats-cert empty", "both --nats-cert and --nats-key"),
        ("--nats nats://127.0.0.1:1 --node a --nats-replicas 0", "use 1 to 5"),
        // The absent file ends each of these before any connection.
        ("--nats nats://u:secret@broker.invalid --node a --nats-creds absent", "at broker.invalid unencrypted"),
        ("--nats nats://broker.invalid --node a --nats-creds absent --nats-plaintext", "cannot read absent"),
        ("--nats tls://broker.invalid --node a --nats-creds absent", "cannot read absent"),
        ("--fabric b/cpu", "only `run`"),
    ] {
        let (_, error) = machine.expect(2, &format!("serve {flags}"));
        assert!(error.contains(cause) && !error.contains("secret"), "{flags}: {error}");
    }
}

#[test]
fn a_node_that_is_not_let_in_says_why_and_serves_alone() {
    let Some(nats) = Nats::start("-js --user joule --pass s3/cret") else { return };
    let [first, second] = machines();
    let refused = serve_as_a(&nats, &first, "joule:mistaken@");
    wait_for_membership(&refused, Some("authorization violation"));
    assert!(refused.job(&gemm("int8", 2, 2, 2))["fabric"] == "cpu" && !refused.log().contains("mistaken"));
    drop(refused);

    let named = serve_as_a(&nats, &first, "joule:s3%2Fcret@");
    wait_for_membership(&named, None);
    let second = second.with("NATS_USER", "joule").with("NATS_PASSWORD", "s3/cret");
    let namesake = serve_as_a(&nats, &second, "");
    wait_for_membership(&namesake, Some("another node is named a"));
    named.stop();
    wait_for_membership(&namesake, None);
    drop(namesake);

    let plain = Nats::start("").unwrap();
    wait_for_membership(&plain.node(&first, "a", ""), Some("no JetStream"));
}

#[test]
fn tls_checks_both_sides_and_a_token_may_stand_in_the_url() {
    let [machine] = machines();
    if !need_program("openssl", "openssl", "version") {
        return;
    }
    make_certificate(&machine, "server");
    make_certificate(&machine, "client");
    let [certificate, key, client] =
        ["server.crt", "server.key", "client.crt"].map(|name| machine.path(name).display().to_string());
    let flags = format!("-js --auth t0ken --tlsverify --tlscert {certificate} --tlskey {key} --tlscacert {client}");
    let Some(nats) = Nats::start(&flags) else { return };
    for (authority, cause) in [("client.crt", Some("certificate")), ("server.crt", None)] {
        let url = format!("tls://t0ken@127.0.0.1:{}", nats.port);
        let config = format!(
            "nats = '{url}'\nnode = 'a'\nnats_ca = '{authority}'\nnats_cert = 'client.crt'\nnats_key = 'client.key'"
        );
        fs::write(machine.path("node.toml"), config).unwrap();
        wait_for_membership(&machine.serve("--config node.toml --no-idle-calibration"), cause);
    }
}
