//! The shape of the workspace: crates depend one way, and so do the top-level modules of each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use serde::Deserialize;
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, ImplItem, Item, Type};

/// The crates that each crate may use, by folder. It may also use whatever those may.
const LAYERS: &[(&str, &[&str])] = &[
    ("testing", &[]),
    ("util", &[]),
    ("kernels", &["util"]),
    ("meter", &["util"]),
    ("scheduler", &["util"]),
    ("receipts", &["util"]),
    ("fabrics", &["kernels"]),
    ("model", &["kernels"]),
    ("protocol", &["kernels", "meter", "receipts", "scheduler"]),
    ("generation", &["fabrics", "model", "protocol"]),
    ("storage", &["protocol"]),
    ("audit", &["generation"]),
    ("engine", &["generation", "storage"]),
    ("jobs", &["engine"]),
    ("cluster", &["jobs"]),
    ("joulemux", &["audit", "cluster"]),
];

#[derive(Deserialize)]
struct CargoMetadata {
    packages: Vec<CargoPackage>,
}

#[derive(Deserialize)]
struct CargoPackage {
    name: String,
    dependencies: Vec<CargoDependency>,
    targets: Vec<CargoTarget>,
}

#[derive(Deserialize)]
struct CargoDependency {
    name: String,
    /// `dev`, `build`, or none for a normal one.
    kind: Option<String>,
    /// Only the workspace's own crates have one.
    path: Option<PathBuf>,
}

#[derive(Deserialize)]
struct CargoTarget {
    kind: Vec<String>,
    src_path: PathBuf,
}

fn cargo(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments.split(' ')).arg("--offline").current_dir(env!("CARGO_MANIFEST_DIR"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn packages() -> Vec<CargoPackage> {
    serde_json::from_str::<CargoMetadata>(&cargo("metadata --no-deps --format-version 1")).unwrap().packages
}

fn may_use(user: &str, used: &str) -> bool {
    let Some((_, below)) = LAYERS.iter().find(|(name, _)| *name == user) else {
        panic!("the crate {user} has no place in LAYERS");
    };
    below.iter().any(|name| *name == used || may_use(name, used))
}

#[test]
fn crates_depend_one_way() {
    let mut forbidden = Vec::new();
    for package in packages() {
        let user = package.name.trim_start_matches("joulemux-");
        assert!(!may_use(user, user));
        for dependency in &package.dependencies {
            let used = dependency.name.trim_start_matches("joulemux-");
            if dependency.path.is_some() && dependency.kind.as_deref() != Some("dev") && !may_use(user, used) {
                forbidden.push(format!("{user} uses {used}"));
            }
        }
    }
    assert!(forbidden.is_empty(), "{forbidden:#?}");
}

#[test]
fn only_the_cluster_feature_brings_nats() {
    let has_nats = |features: &str| {
        let options = "--package joulemux --edges normal,build --prefix none --no-default-features";
        cargo(&format!("tree {options} --features {features}")).lines().any(|line| line.starts_with("async-nats "))
    };
    assert!(has_nats("cluster"));
    assert!(!has_nats("cuda,webgpu"));
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut report = String::new();
    for package in packages() {
        for target in package.targets.iter().filter(|target| target.kind == ["lib"] || target.kind == ["bin"]) {
            for cycle in ImportGraph::read(&target.src_path).cycles() {
                report += &format!("{}: {cycle}\n", package.name);
            }
        }
    }
    assert!(report.is_empty(), "these modules import each other:\n{report}");
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let lib = "mod a; mod b; mod c; pub use a::{Thing as Renamed}; pub use c::*; struct Holder(a::Thing);";
    let cycles_with = |b: &str, inner: &str| {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("b")).unwrap();
        for (path, code) in [
            ("lib.rs", lib),
            ("a.rs", "use crate::b::Other; pub struct Thing;"),
            ("b/mod.rs", &format!("mod inner; {b}")),
            ("b/inner.rs", inner),
            ("c.rs", "pub fn globbed() { crate::a::run() }"),
        ] {
            fs::write(dir.path().join(path), code).unwrap();
        }
        ImportGraph::read(&dir.path().join("lib.rs")).cycles()
    };
    for (b, inner, cycle) in [
        ("use crate::a::Thing;", "", "a -> b -> a"),
        ("use crate::{b::inner, a::{self}};", "", "a -> b -> a"),
        ("use super::Renamed;", "", "a -> b -> a"),
        ("", "fn f() { println!(\"{}\", super::super::a::NAME) }", "a -> b -> a"),
        ("mod inline { type T = crate::Renamed; }", "", "a -> b -> a"),
        ("#[cfg(not(test))] use crate::a;", "", "a -> b -> a"),
        ("use crate::globbed;", "", "a -> b -> c -> a"),
        ("use crate::Holder;", "", "a -> b -> Holder -> a"),
        ("use super::*;", "", "a -> b -> a"),
    ] {
        assert_eq!(cycles_with(b, inner).first().map(String::as_str), Some(cycle), "{b}{inner}");
    }
    for (b, inner) in [
        ("/// [`crate::a`]\npub(crate) fn f() {}", "use super::a;"),
        ("#[cfg(test)] mod tests { use crate::a; }", ""),
        ("impl Other { #[cfg(all(test, unix))] fn f(_: crate::Renamed) {} }", ""),
    ] {
        assert_eq!(cycles_with(b, inner), [""; 0], "{b}{inner}");
    }
}

/// Who uses whom, among a crate's top-level modules and the items of its root file.
#[derive(Default)]
struct ImportGraph {
    modules: BTreeSet<String>,
    /// The names in the crate's root that each module or root item mentions.
    mentions: BTreeMap<String, BTreeSet<String>>,
    /// For each name that the root file imports, the module or crate that it comes from.
    imports: BTreeMap<String, String>,
    /// The top-level modules that have an item of each name, for names that reach the root through a `*`.
    definitions: BTreeMap<String, BTreeSet<String>>,
}

impl ImportGraph {
    fn read(root_file: &Path) -> Self {
        let mut graph = Self::default();
        for item in parse_items(root_file) {
            match &item {
                Item::Mod(module) => {
                    let name = module.ident.to_string();
                    graph.add_item(&name, 0, root_file.parent().unwrap(), &item);
                    graph.modules.insert(name);
                }
                Item::Use(import) => {
                    let mut words = words(import.tree.to_token_stream());
                    words.retain(|word| word != "self" && word != "crate");
                    for word in &words[1..] {
                        graph.imports.entry(word.clone()).or_insert(words[0].clone());
                    }
                }
                _ => {
                    if let Some(name) = item_name(&item) {
                        graph.mentions.entry(name).or_default().extend(path_starts(without_tests(&item)));
                    }
                }
            }
        }
        graph
    }

    /// Adds an item that lies `depth` modules below the root. Its child modules' files are in `dir`.
    fn add_item(&mut self, top_module: &str, depth: usize, dir: &Path, item: &Item) {
        let Item::Mod(module) = item else {
            if let Some(name) = item_name(item)
                && !matches!(item, Item::Impl(_))
            {
                self.definitions.entry(name).or_default().insert(top_module.into());
            }
            let mentions = self.mentions.entry(top_module.into()).or_default();
            mentions.extend(root_names(without_tests(item), depth));
            return;
        };
        let dir = dir.join(module.ident.to_string());
        let items = match &module.content {
            Some((_, items)) => items.iter().filter(|item| !is_test_only(item)).cloned().collect(),
            None if dir.join("mod.rs").exists() => parse_items(&dir.join("mod.rs")),
            None => parse_items(&dir.with_extension("rs")),
        };
        for item in &items {
            self.add_item(top_module, depth + 1, &dir, item);
        }
    }

    /// The modules and root items that a name in the root may stand for.
    fn resolve<'a>(&'a self, name: &'a String) -> Vec<&'a String> {
        if name == "*" {
            self.mentions.keys().collect()
        } else if self.mentions.contains_key(name) {
            vec![name]
        } else if let Some(source) = self.imports.get(name) {
            self.modules.get(source).into_iter().collect()
        } else {
            self.definitions.get(name).into_iter().flatten().collect()
        }
    }

    /// One shortest cycle through each module that is in any, unless an earlier cycle has shown that module.
    fn cycles(&self) -> Vec<String> {
        let mut cycles: Vec<Vec<&str>> = Vec::new();
        for module in &self.modules {
            if !cycles.iter().any(|cycle| cycle.contains(&module.as_str()))
                && let Some(cycle) = self.cycle_through(module)
            {
                cycles.push(cycle);
            }
        }
        cycles.iter().map(|cycle| cycle.join(" -> ")).collect()
    }

    /// Searches breadth first for a way back to `start` that passes another module.
    fn cycle_through<'a>(&'a self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut paths = VecDeque::from([vec![start]]);
        let mut visited = BTreeSet::new();
        while let Some(path) = paths.pop_front() {
            let has_left = path[1..].iter().any(|name| self.modules.contains(*name));
            let mentions = self.mentions.get(path[path.len() - 1]).into_iter().flatten();
            for next in mentions.flat_map(|name| self.resolve(name)) {
                let longer = [&path[..], &[next.as_str()]].concat();
                if next == start && has_left {
                    return Some(longer);
                }
                if next != start && visited.insert((next, has_left)) {
                    paths.push_back(longer);
                }
            }
        }
        None
    }
}

/// The items of a file, but for those that only tests have.
fn parse_items(path: &Path) -> Vec<Item> {
    let code = fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut items = syn::parse_file(&code).unwrap().items;
    items.retain(|item| !is_test_only(item));
    items
}

fn is_test_only(item: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream<'_>| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<TokenStream>()?;
        Ok(attributes)
    };
    leading_attributes.parse2(item.to_token_stream()).unwrap().iter().any(|attribute| {
        let condition = attribute.meta.to_token_stream().to_string().replace(' ', "");
        condition == "cfg(test)" || condition.starts_with("cfg(all(test,")
    })
}

fn without_tests(item: &Item) -> TokenStream {
    let mut item = item.clone();
    if let Item::Impl(block) = &mut item {
        block.items.retain(|member: &ImplItem| !is_test_only(member));
    }
    item.into_token_stream()
}

/// An `impl` block goes by the name of its type.
fn item_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Impl(block) => match &*block.self_ty {
            Type::Path(path) => &path.path.segments.last()?.ident,
            _ => return None,
        },
        _ => return None,
    };
    Some(name.to_string())
}

fn words(tokens: TokenStream) -> Vec<String> {
    let mut found = Vec::new();
    for token in tokens {
        match token {
            TokenTree::Ident(word) => found.push(word.to_string()),
            TokenTree::Group(group) => found.extend(words(group.stream())),
            _ => {}
        }
    }
    found
}

/// What an item of the root file may mean by its bare words: types, and the first segments of paths.
fn path_starts(tokens: TokenStream) -> Vec<String> {
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    let mut names = root_names(tokens.iter().cloned().collect(), 0);
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => names.extend(path_starts(group.stream())),
            TokenTree::Ident(word) if at < 2 || !starts_with_separator(&tokens[at - 2..]) => {
                let word = word.to_string();
                if word.starts_with(char::is_uppercase) || starts_with_separator(&tokens[at + 1..]) {
                    names.push(word);
                }
            }
            _ => {}
        }
    }
    names
}

/// The names that follow `crate::`, or as many `super::` as lead up from `depth` to the root.
/// Tokens are searched, and not syntax, so that the arguments of macros count too.
fn root_names(tokens: TokenStream, depth: usize) -> Vec<String> {
    let tokens: Vec<TokenTree> = tokens.into_iter().collect();
    let mut names = Vec::new();
    let mut levels_up = 0;
    let mut rest = &tokens[..];
    while let [token, after @ ..] = rest {
        rest = after;
        match token {
            TokenTree::Ident(word) if (word == "crate" || word == "super") && starts_with_separator(after) => {
                rest = &after[2..];
                levels_up = if word == "crate" { depth } else { levels_up + 1 };
                if levels_up == depth {
                    names.extend(first_segments(&rest[0]));
                }
                continue;
            }
            TokenTree::Group(group) => names.extend(root_names(group.stream(), depth)),
            _ => {}
        }
        levels_up = 0;
    }
    names
}

/// `a` for `a`, and `a` and `b` for `{a::x, b}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
            let tokens: Vec<TokenTree> = group.stream().into_iter().collect();
            tokens.split(|token| is_punct(token, ',')).filter_map(<[_]>::first).flat_map(first_segments).collect()
        }
        _ => vec![token.to_string()],
    }
}

fn starts_with_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [first, second, ..] if is_punct(first, ':') && is_punct(second, ':'))
}

fn is_punct(token: &TokenTree, sign: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign)
}
