//! Listing entries, and fetching them by caller.

use joulemux_receipts::{EntryFilter, LogStatement};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::{TestLog, seeded, statement};

#[test]
fn pages_give_exactly_the_matching_entries_newest_first() {
    let node = TestLog::new();
    let fabrics = ["cpu", "cuda:0", "cuda:10", "cuda:1", "cudax"];
    let labels =
        |n: usize| (["receipt", "meter"][n % 7 / 6], ["ada", "bo"][n % 2], fabrics[n % 5], ["a", "b", "c"][n % 3]);
    for (n, (kind, caller, fabric, tag)) in (0..40).map(labels).enumerate() {
        let predicate =
            json!({"caller": caller, "fabric": fabric, "op": tag, "status": "done", "energy": {"method": tag}});
        node.log.append(LogStatement { kind, predicate, ..statement(n) }).unwrap();
    }
    let any_of = |values: &'static [&'static str]| option::of(select(values));
    let given = (any_of(&["receipt", "meter"]), any_of(&["ada", ""]), any_of(&["cpu", "cuda", "cuda:1"]));
    let others = (any_of(&["a"]), any_of(&["done", "done", "failed"]), any_of(&["a", "b"]), 1..9usize);
    let result = seeded(100).run(&(given, others), |((kind, caller, fabric), (op, status, method, limit))| {
        let mut filter = EntryFilter { kind, caller, op, fabric, status, method, before: None };
        let mut listed = Vec::new();
        while let page = node.log.reader().list(&filter, limit, |entry| entry).unwrap()
            && let Some(last) = page.last()
        {
            prop_assert!(page.len() <= limit && last.predicate["id"] == json!(last.index.to_string()));
            filter.before = Some(last.index);
            listed.extend(page.iter().map(|entry| entry.index as usize));
        }
        let matches = |&n: &usize| {
            let own = labels(n);
            let own_fabric = if fabric == Some("cuda") { own.2.split(':').next().unwrap() } else { own.2 };
            let pairs =
                [(kind, own.0), (caller, own.1), (fabric, own_fabric), (op, own.3), (status, "done"), (method, own.3)];
            pairs.iter().all(|(wanted, label)| wanted.is_none_or(|wanted| wanted == *label))
        };
        prop_assert_eq!(listed, (0..40).rev().filter(matches).collect::<Vec<_>>());
        Ok(())
    });
    result.unwrap();
}

#[test]
fn a_caller_fetches_only_its_own() {
    let node = TestLog::new();
    let bundle = node.log.append(LogStatement { predicate: json!({"caller": "ada"}), ..statement("hers") }).unwrap();
    node.append("nobody's");
    assert_eq!(node.log.bundle_for("hers", Some("ada")).unwrap(), Some(bundle));
    assert_eq!(node.log.bundle_for("hers", Some("bo")).unwrap(), None);
    assert_eq!(node.log.bundle_for("nobody's", Some("ada")).unwrap(), None);
}
