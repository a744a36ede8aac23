//! What the name in a pin, an exclusion or a schedule stands for.
//!
//! An id is `cpu` or `cuda:0` on the node at hand, and `NODE/cpu` on any node. Either half of a name
//! with a slash may be `*`. A kind of GPU alone stands for that kind on every node.

const ANY: &str = "*";
/// Each node has one of these, so their names are ids too.
const HOST_KINDS: [&str; 2] = ["cpu", REFERENCE];
/// The definition can be pinned, but is never chosen.
const REFERENCE: &str = "reference";

/// Whether `name`, a fabric's id or a kind, stands for the fabric `id` of the same node.
pub fn names(name: &str, id: &str) -> bool {
    name == id || name == kind_of(id)
}

/// The node in a name or an id, if it has one, and the rest.
pub fn split_node(name: &str) -> (Option<&str>, &str) {
    name.split_once('/').map_or((None, name), |(node, rest)| (Some(node), rest))
}

/// A name that means on every node what `name` means on `node`.
pub fn absolute_name(node: &str, name: &str) -> String {
    if is_gpu_kind(name) { name.into() } else { absolute_id(node, name) }
}

/// The id by which every node knows the fabric that is `id` on `node`.
pub fn absolute_id(node: &str, id: &str) -> String {
    if id.contains('/') { id.into() } else { format!("{node}/{id}") }
}

/// Whether `name` stands for `id`, when both are read on the node `home`.
pub(crate) fn matches_on(home: Option<&str>, name: &str, id: &str) -> bool {
    let (wanted_node, wanted) = split_node(name);
    let (node, fabric) = split_node(id);
    let is_any_node = wanted_node.map_or_else(|| is_gpu_kind(wanted), |wanted_node| wanted_node == ANY);
    let is_any_fabric = wanted_node.is_some() && wanted == ANY && fabric != REFERENCE;
    (is_any_fabric || names(wanted, fabric)) && (is_any_node || wanted_node.or(home) == node.or(home))
}

fn kind_of(id: &str) -> &str {
    id.split_once(':').map_or(id, |(kind, _)| kind)
}

fn is_gpu_kind(name: &str) -> bool {
    !name.contains(':') && !HOST_KINDS.contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: [&str; 7] = ["cpu", "cuda:0", "reference", "b/cpu", "b/cuda:0", "b/cuda:1", "c/cpu"];

    #[test]
    fn a_name_stands_for_the_same_fabrics_on_every_node_once_it_is_absolute() {
        for (name, meant) in [
            ("cpu", "cpu"),
            ("a/cpu", "cpu"),
            ("cuda:0", "cuda:0"),
            ("cuda", "cuda:0 b/cuda:0 b/cuda:1"),
            ("b/cuda", "b/cuda:0 b/cuda:1"),
            ("a/*", "cpu cuda:0"),
            ("*/cpu", "cpu b/cpu c/cpu"),
            ("reference", "reference"),
            ("d/cpu", ""),
            ("*", ""),
        ] {
            let on_a: Vec<_> = IDS.into_iter().filter(|id| matches_on(Some("a"), name, id)).collect();
            assert_eq!(on_a.join(" "), meant, "{name}");
            let is_named_on_b = |id: &&str| matches_on(Some("b"), &absolute_name("a", name), &absolute_id("a", id));
            assert_eq!(IDS.into_iter().filter(is_named_on_b).collect::<Vec<_>>(), on_a, "{name}");
        }
    }
}
