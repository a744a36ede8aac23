//! Who may reach the service.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::{call, small_job};
use crate::support::{Machine, Service, decode, need_program, statement, wait_until, with};

const ALICE: &str = "secret-of-alice-0123456789";
const OPERATOR: &str = "secret-of-olga-0123456789";
const AUDITOR: &str = "secret-of-audrey-0123456789";

fn machine_with_tokens() -> Machine {
    let machine = Machine::without_drivers();
    let text = format!("\u{feff}alice {ALICE}\r\n# Staff\r\nolga {OPERATOR} operator\r\naudrey {AUDITOR} auditor\r\n");
    fs::write(machine.path("tokens"), text).unwrap();
    machine
}

fn call_as(service: &Service, token: &str, target: &str, body: &str) -> (u16, Value) {
    call(service, target, &[("Authorization", &format!("Bearer {token}"))], body)
}

#[test]
fn only_the_public_routes_answer_without_a_token() {
    let machine = machine_with_tokens();
    let service = machine.serve("--tokens tokens");
    let mut open = Vec::new();
    for (path, operations) in service.get_json("/openapi.json")["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let target = format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""));
            let is_open = call(&service, &target, &[], "").0 != 401;
            assert_eq!(is_open, operation["security"] == json!([]), "{target}");
            assert_eq!(is_open, call_as(&service, &ALICE[1..], &target, "").0 != 401, "{target}");
            assert_ne!(call_as(&service, ALICE, &target, "").0, 401, "{target}");
            if is_open {
                open.push(target);
            }
        }
    }
    let public = ["/healthz", "/log/checkpoint", "/log/tile/path", "/log/witnessed", "/readyz", "/v1/keys"];
    assert_eq!(open, public.map(|path| format!("GET {path}")));
    let refusal = service.agent.get(format!("{}/v1/fabrics", service.url)).call().unwrap();
    assert_eq!(refusal.headers()["www-authenticate"], "Bearer");
}

#[test]
fn a_role_opens_only_its_own_routes() {
    let machine = machine_with_tokens();
    let service = machine.serve("--tokens tokens");
    let measured = with(&serde_json::from_str(&small_job()).unwrap(), json!({"measure": true})).to_string();
    for (target, body, holder) in [
        ("POST /v1/jobs", &*measured, OPERATOR),
        ("POST /v1/keys/rotate", "", OPERATOR),
        ("POST /v1/models", r#"{"model": "synthetic:tiny"}"#, OPERATOR),
        ("DELETE /v1/models/synthetic:tiny", "", OPERATOR),
        ("GET /log/envelopes/000.p/1", "", AUDITOR),
    ] {
        for token in [ALICE, OPERATOR, AUDITOR] {
            let (status, answer) = call_as(&service, token, target, body);
            assert_eq!(status == 403, token != holder, "{target} with {token}: {answer}");
        }
    }
}

#[test]
fn a_caller_is_known_by_its_name_and_keeps_its_prefix_cache_to_itself() {
    let machine = machine_with_tokens();
    let service = machine.serve("--tokens tokens --model synthetic:tiny --log-level debug");
    let job = with(&decode(2), json!({"prompt": "x".repeat(50)})).to_string();
    let answers = [ALICE, OPERATOR, ALICE].map(|token| call_as(&service, token, "POST /v1/jobs", &job).1);
    assert_eq!(answers.each_ref().map(|answer| &answer["cached_tokens"]), [0, 0, 49].map(Value::from).each_ref());

    let signed = statement(&answers[0]["receipt"]);
    assert!(signed.contains(r#""caller":"alice""#) && !signed.contains("secret-of"), "{signed}");
    wait_until("the log", || service.log().contains(r#""caller":"olga""#));
    assert!(!service.log().contains("secret-of"));
}

#[test]
fn a_hangup_revokes_tokens_unless_the_file_is_broken() {
    let machine = machine_with_tokens();
    let service = machine.serve("--tokens tokens");
    let statuses_after = |file: &str, log_line: &str| {
        fs::write(machine.path("tokens"), file).unwrap();
        service.signal("-HUP");
        wait_until(log_line, || service.log().contains(log_line));
        [ALICE, OPERATOR].map(|token| call_as(&service, token, "GET /v1/fabrics", "").0)
    };
    assert_eq!(statuses_after("", "stay in use"), [200, 200]);
    assert_eq!(statuses_after(&format!("olga {OPERATOR}"), "reloaded"), [401, 200]);
}

#[test]
fn no_token_may_have_the_name_of_the_services_own_user() {
    let machine = Machine::without_drivers();
    fs::write(machine.path("tokens"), format!("alice {ALICE}\nlocal {OPERATOR}\n")).unwrap();
    assert!(machine.expect(2, "serve --tokens tokens").1.contains("line 2: the name `local`"));
}

/// Writes `NAME.crt` and `NAME.key`.
pub(crate) fn make_certificate(machine: &Machine, name: &str) {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.crt -keyout {name}.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    );
    let made = Command::new("openssl").args(arguments.split(' ')).current_dir(machine.path("")).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

#[test]
fn https_serves_callers_while_local_commands_need_no_token_or_trust() {
    if !need_program("openssl", "openssl", "version") {
        return;
    }
    let machine = machine_with_tokens();
    make_certificate(&machine, "ours");
    make_certificate(&machine, "other");
    assert!(machine.expect(2, "serve --tls-cert ours.crt --tls-key other.key").1.contains("the key is not that of"));

    let mut service = machine.serve("--tokens tokens --tls-cert ours.crt --tls-key ours.key");
    assert!(service.agent.get(format!("{}/healthz", service.url.replace("https", "http"))).call().is_err());
    let ours = Certificate::from_pem(&fs::read(machine.path("ours.crt")).unwrap()).unwrap();
    let tls = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&[ours])).build();
    service.agent = Agent::config_builder().proxy(None).http_status_as_error(false).tls_config(tls).build().into();
    assert_eq!(call_as(&service, ALICE, "POST /v1/jobs", &small_job()).1["status"], "succeeded");

    machine.write_matrix("a.npy", &[1, 2, 3, 4]);
    assert_eq!(machine.json("run gemm a.npy a.npy")["status"], "succeeded");
    let token_file = machine.path("data/service.token");
    assert_eq!(token_file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(call_as(&service, &fs::read_to_string(token_file).unwrap(), "GET /v1/fabrics", "").0, 401);
    service.url = fs::read_to_string(machine.path("data/service.url")).unwrap();
    assert_eq!(service.get("/v1/fabrics").0, 401, "the private listener is not open to other users");
}

#[test]
fn without_tokens_a_page_from_another_origin_gets_nothing() {
    let machine = Machine::without_drivers();
    let service = machine.serve("--allow-host proxy.test");
    let page = |host, origin| vec![("Host", host), ("Origin", origin)];
    for (headers, status) in [
        (page("localhost:7878", "http://localhost:7878"), 200),
        (page("[::1]:7878", "http://[::1]:7878"), 200),
        (page("Proxy.test", "https://proxy.test"), 200),
        (vec![("Sec-Fetch-Site", "same-origin")], 200),
        (page("localhost:7878", "http://localhost:3000"), 403),
        (page("localhost:7878", "https://page.test"), 403),
        (page("localhost:7878", "null"), 403),
        (page("rebound.test:7878", "http://rebound.test:7878"), 403),
        (vec![("Host", "localhost.rebound.test")], 403),
        (vec![("Host", "127.0.0.1.rebound.test")], 403),
        (vec![("Sec-Fetch-Site", "cross-site")], 403),
    ] {
        for (target, expected) in [("POST /v1/jobs", status), ("GET /v1/fabrics", status), ("GET /healthz", 200)] {
            assert_eq!(call(&service, target, &headers, &small_job()).0, expected, "{target} with {headers:?}");
        }
    }
}
