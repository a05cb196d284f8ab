//! Finds import cycles among the modules of each crate.
//!
//! A module depends on its sibling if it, or any module inside it, names an item of that sibling, directly or through
//! a re-export in a module above. Test modules do not count, and neither do a parent's own items.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, ItemMod, UseTree};

use crate::shell::root;

/// The segments of a path. A module's path starts below the crate's root.
type Names = Vec<String>;

/// For each module, the siblings that it uses, each with one path that shows it.
type Graph = BTreeMap<Names, BTreeMap<Names, String>>;

#[derive(Default)]
struct Module {
    /// The names that its own items define.
    defined: BTreeSet<String>,
    imports: BTreeMap<String, Names>,
    globs: Vec<Names>,
    /// Every path that its code mentions.
    mentions: BTreeSet<Names>,
}

/// Checks the crates with these names, or else all those under `crates`.
pub(crate) fn run(names: &[String]) -> Result<()> {
    let crates = root().join("crates");
    let mut names = names.to_vec();
    if names.is_empty() {
        for entry in fs::read_dir(&crates)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.sort();
    }
    let mut count = 0;
    for name in names {
        let source = crates.join(&name).join("src");
        let mut files = ["lib.rs", "main.rs"].map(|file| source.join(file)).into_iter();
        let file = files.find(|file| file.exists());
        let file = file.with_context(|| format!("there is no crate {name} in crates/"))?;
        for cycle in Crate::read(&file)?.cycles() {
            println!("{name}: {cycle}");
            count += 1;
        }
    }
    ensure!(count == 0, "import cycles: {count}");
    Ok(())
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Names, Module>,
}

impl Crate {
    fn read(file: &Path) -> Result<Self> {
        let mut this = Self::default();
        let folder = file.parent().context("a file has a folder")?;
        this.add(Names::new(), &parse(file)?, folder)?;
        Ok(this)
    }

    /// Adds a module and those inside it, whose files are in `folder`.
    fn add(&mut self, path: Names, items: &[Item], folder: &Path) -> Result<()> {
        let mut module = self.modules.remove(&path).unwrap_or_default();
        for item in items {
            let Item::Mod(child) = item else {
                module.defined.extend(defined_name(item));
                module.visit_item(item);
                continue;
            };
            if is_for_tests(child) {
                continue;
            }
            let name = child.ident.to_string();
            let (child_path, child_folder) = (joined(&path, &name), folder.join(&name));
            if let Some((_, items)) = &child.content {
                self.add(child_path, items, &child_folder)?;
            } else {
                let beside = child_folder.with_extension("rs");
                let file = if beside.exists() { beside } else { child_folder.join("mod.rs") };
                self.add(child_path, &parse(&file)?, &child_folder)?;
            }
        }
        self.modules.insert(path, module);
        Ok(())
    }

    /// Follows `path`, as it is written in `scope`, until it leaves the modules that hold `user`. Gives the module
    /// that it enters then, which is a sibling of `user` or of a module above it.
    fn resolve(&self, user: &[String], scope: &[String], path: &[String]) -> Option<Names> {
        if !user.starts_with(scope) {
            return Some(scope.to_vec());
        }
        let (name, rest) = path.split_first()?;
        let (module, child) = (&self.modules[scope], joined(scope, name));
        match name.as_str() {
            "crate" => self.resolve(user, &[], rest),
            "self" => self.resolve(user, scope, rest),
            "super" => self.resolve(user, scope.split_last()?.1, rest),
            _ if self.modules.contains_key(&child) => self.resolve(user, &child, rest),
            _ if module.defined.contains(name) => None,
            _ => match module.imports.get(name) {
                // A path such as `bitflags::bitflags` starts in another crate.
                Some(import) if import[0] == *name => None,
                Some(import) => self.resolve(user, scope, &[import, rest].concat()),
                None => module.globs.iter().find_map(|glob| {
                    let source = self.module_at(scope, glob)?;
                    self.has(&source, name).then(|| self.resolve(user, &source, path))?
                }),
            },
        }
    }

    /// The module that `path`, as it is written in `scope`, names.
    fn module_at(&self, scope: &[String], path: &[String]) -> Option<Names> {
        let mut found = scope.to_vec();
        for name in path {
            match name.as_str() {
                "crate" => found.clear(),
                "self" => {}
                "super" => _ = found.pop(),
                _ => found.push(name.clone()),
            }
        }
        self.modules.contains_key(&found).then_some(found)
    }

    fn has(&self, module: &[String], name: &str) -> bool {
        let Module { defined, imports, .. } = &self.modules[module];
        defined.contains(name)
            || imports.contains_key(name)
            || self.modules.contains_key(&joined(module, name))
    }

    fn graph(&self) -> Graph {
        let mut graph = Graph::new();
        for (user, module) in &self.modules {
            for path in &module.mentions {
                let Some(used) = self.resolve(user, user, path) else { continue };
                // A longer path is that of the user's own child.
                if let Some(sibling) = user.get(..used.len()) {
                    let evidence = || format!("{} uses {}", user.join("::"), path.join("::"));
                    let edges = graph.entry(sibling.to_vec()).or_default();
                    edges.entry(used).or_insert_with(evidence);
                }
            }
        }
        graph
    }

    /// Describes each largest set of modules that all depend on each other.
    fn cycles(&self) -> Vec<String> {
        let graph = self.graph();
        let reach: BTreeMap<_, _> =
            graph.keys().map(|module| (module, reachable(&graph, module))).collect();
        let mut sets = BTreeSet::new();
        for (module, others) in &reach {
            let leads_back = |other: &&Names| reach.get(other).is_some_and(|r| r.contains(module));
            sets.insert(BTreeSet::from_iter(others.iter().copied().filter(leads_back)));
        }
        let describe = |set: &BTreeSet<&Names>| {
            let mut text = Vec::from_iter(set.iter().map(|module| module.join("::"))).join(", ");
            for (used, evidence) in set.iter().flat_map(|module| &graph[*module]) {
                if set.contains(used) {
                    text += &format!("\n    {evidence}, from {}", used.join("::"));
                }
            }
            text
        };
        sets.iter().filter(|set| !set.is_empty()).map(describe).collect()
    }
}

fn reachable<'a>(graph: &'a Graph, start: &'a Names) -> BTreeSet<&'a Names> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(module) = pending.pop() {
        let used = graph.get(module).into_iter().flat_map(BTreeMap::keys);
        pending.extend(used.filter(|used| found.insert(*used)));
    }
    found
}

impl Module {
    fn add_import(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(path) => {
                return self.add_import(&joined(prefix, &path.ident.to_string()), &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_import(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.mentions.insert(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        let path = if name == "self" { prefix.to_vec() } else { joined(prefix, &name.to_string()) };
        self.mentions.insert(path.clone());
        self.imports.extend(alias.or(path.last().cloned()).map(|alias| (alias, path)));
    }

    /// Finds the paths among a macro's tokens, which have no syntax tree.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Names::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Ident(name) => {
                    if colons != 2 {
                        path.clear();
                    }
                    path.push(name.to_string());
                    colons = 0;
                    if path.len() > 1 {
                        self.mentions.insert(path.clone());
                    }
                }
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                _ => path.clear(),
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_import(&[], &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mentions.insert(path.segments.iter().map(|part| part.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    /// `pub(in crate::a)` uses nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn parse(file: &Path) -> Result<Vec<Item>> {
    let parsed = || anyhow::Ok(syn::parse_file(&fs::read_to_string(file)?)?.items);
    parsed().with_context(|| format!("reading {}", file.display()))
}

fn joined(path: &[String], name: &str) -> Names {
    [path, &[name.to_owned()]].concat()
}

fn is_for_tests(module: &ItemMod) -> bool {
    let mut lists = module.attrs.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}

fn defined_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The modules of each cycle in a crate of one file.
    fn cycles(source: &str) -> Vec<String> {
        let mut parsed = Crate::default();
        parsed.add(Names::new(), &syn::parse_file(source).unwrap().items, Path::new("")).unwrap();
        parsed.cycles().iter().map(|cycle| cycle.lines().next().unwrap().to_owned()).collect()
    }

    #[test]
    fn every_way_to_name_a_sibling_closes_a_cycle() {
        for (root, back) in [
            ("", "use crate::a::A;"),
            ("", "use super::{a::{self as first}};"),
            ("", "fn f(_: Vec<crate::a::A>) {}"),
            ("", "fn f() { assert!(crate::a::A::ok()); }"),
            ("", "mod inner { use super::super::a::A; }"),
            ("pub use a::A as Renamed;", "use crate::Renamed;"),
            ("pub use a::*;", "use crate::A;"),
            ("use a::A;", "use super::*; fn f(_: A) {}"),
        ] {
            let source =
                format!("{root} mod a {{ pub struct A(crate::b::B); }} mod b {{ {back} }}");
            assert_eq!(cycles(&source), ["a, b"], "{source}");
        }
    }

    #[test]
    fn a_cycle_is_named_at_its_level_and_without_bystanders() {
        let source = "mod top { mod a { use super::b; } mod b { use super::{c, d}; }
            mod c { use crate::top::a; } mod d {} mod e { use super::a; } }";
        assert_eq!(cycles(source), ["top::a, top::b, top::c"]);
    }

    #[test]
    fn tests_parents_and_other_crates_make_no_cycle() {
        let source = "use bitflags::bitflags; pub use a::*; struct Shared(a::A);
            mod a { pub struct A(crate::b::B, crate::Shared); }
            mod b { use crate::{Shared, bitflags}; #[cfg(test)] mod tests { use crate::a::A; } }";
        assert_eq!(cycles(source), [""; 0]);
    }
}
