//! The library's imports point one way: from folder to folder as the architecture page orders them, and never in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// A module's path from the root of its crate.
type Module = Vec<String>;

/// A path in a file, such as `crate::ir::Graph`, and whether it is re-exported.
struct Import {
    path: Vec<String>,
    is_public: bool,
    /// Whether the file does more with it than re-export it.
    is_used: bool,
}

struct Crate(BTreeMap<Module, Vec<Import>>);

impl Crate {
    fn read(folder: &str) -> Self {
        let (root, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), BTreeMap::new());
        let mut pending = vec![root.clone()];
        while let Some(path) = pending.pop() {
            let relative = path.strip_prefix(&root).unwrap().with_extension("");
            let mut module: Module = relative.iter().map(|part| part.to_str().unwrap().to_owned()).collect();
            module.pop_if(|last| last == "mod" || last == "lib");
            if module.last().is_some_and(|last| ["tests", "testing", "misuse"].contains(&&**last)) {
                continue;
            } else if path.is_dir() {
                pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(path).unwrap().replace('\r', "");
                let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
                let code =
                    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
                let is_type = |word: &&str| word.starts_with(char::is_uppercase);
                let types: Vec<_> = code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(is_type).collect();
                let mut imports = imports(code.parse().unwrap(), &[], false);
                for Import { path, is_used, .. } in &mut imports {
                    *is_used |= types.iter().filter(|&name| path.last().is_some_and(|last| last == name)).count() > 1;
                }
                files.insert(module, imports);
            }
        }
        Self(files)
    }

    /// The file that defines what a path names, through any re-exports.
    fn resolve(&self, from: &Module, path: &[String]) -> Option<Module> {
        let child = |module: &Module, name: &String| [&module[..], std::slice::from_ref(name)].concat();
        let is_local = ["crate", "super"].contains(&&*path[0]) || self.0.contains_key(&child(from, &path[0]));
        let mut module = Some(from.clone()).filter(|_| is_local)?;
        for (index, name) in path.iter().enumerate() {
            let is_exported = |import: &&Import| import.is_public && import.path.last() == Some(name);
            let export = self.0.get(&module)?.iter().find(is_exported).filter(|_| module != *from);
            match &**name {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                // A function may have the name of its file.
                _ if self.0.contains_key(&child(&module, name)) && (export.is_none() || index + 1 < path.len()) => {
                    module.push(name.clone())
                }
                _ => return export.map_or(Some(module.clone()), |export| self.resolve(&module, &export.path)),
            }
        }
        Some(module)
    }

    /// The other files that each file uses. Re-exporting a name isn't using it.
    fn dependencies(&self) -> BTreeMap<&Module, BTreeSet<Module>> {
        let used = |(module, imports): (_, &Vec<Import>)| {
            let files = imports.iter().filter(|it| it.is_used).filter_map(|it| self.resolve(module, &it.path));
            files.filter(|file| file != module).collect()
        };
        self.0.iter().map(|file| (file.0, used(file))).collect()
    }
}

/// Every path of two parts or more among some tokens, each after `prefix`.
fn imports(tokens: TokenStream, prefix: &[String], mut is_public: bool) -> Vec<Import> {
    let (tokens, mut found) = (Vec::from_iter(tokens), Vec::new());
    let is = |at: usize, text: &str| {
        tokens.get(at).is_some_and(|it| !matches!(it, TokenTree::Group(_)) && it.to_string() == text)
    };
    let mut path = prefix.to_vec();
    for (at, token) in tokens.iter().enumerate() {
        let goes_on = is(at + 1, ":") && is(at + 2, ":");
        match token {
            TokenTree::Ident(name) if name == "use" => {
                is_public = (1..=2).any(|back| at >= back && is(at - back, "pub") && !is(at - 1, ";"))
            }
            // What a macro names with `$crate` is used where it is called.
            TokenTree::Ident(_) if at > 0 && is(at - 1, "$") => path.push("$".into()),
            TokenTree::Ident(name) if goes_on => path.push(name.to_string()),
            TokenTree::Group(group) => {
                let is_list = !path.is_empty();
                found.extend(imports(group.stream(), &path, is_public && is_list));
                path = prefix.to_vec();
            }
            _ if is(at, ":") => {}
            _ => {
                if !path.is_empty() && (matches!(token, TokenTree::Ident(_)) || is(at, "*")) {
                    path.extend(Some(token.to_string()).filter(|name| name != "self"));
                    found.push(Import { path, is_public, is_used: !is_public });
                }
                (path, is_public) = (prefix.to_vec(), is_public && !is(at, ";"));
            }
        }
    }
    found
}

#[test]
fn each_folder_uses_only_those_above_it_on_the_architecture_page() {
    let page = include_str!("../../docs/architecture.md");
    let rows =
        page.lines().skip_while(|line| !line.starts_with("| Folder")).skip(2).take_while(|line| line.starts_with('|'));
    let order: Vec<_> = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect();
    let core = Crate::read("popart-core/src");
    let folders: BTreeSet<_> = core.0.keys().filter_map(|module| module.first()).map(String::as_str).collect();
    assert_eq!(folders, order.iter().copied().chain(["private"]).collect(), "the page must list every folder");

    let place = |module: &Module| order.iter().position(|folder| module.first().is_some_and(|first| first == folder));
    let mut checked = 0;
    for (module, imports) in core.0.iter().filter(|(module, _)| place(module).is_some()) {
        for Import { path, .. } in imports {
            // A path counts for the folder that it names, and for the one that defines what it names.
            let named = Some(path[1..].to_vec()).filter(|_| path[0] == "crate");
            for used in named.into_iter().chain(core.resolve(module, path)) {
                assert!(place(&used) <= place(module), "{} uses {}", module.join("::"), path.join("::"));
                checked += usize::from(place(&used) < place(module));
            }
        }
    }
    assert!(checked > 1000, "only {checked} imports were found");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for folder in ["src", "popart-core/src", "popart-core/kernels/src", "popart-macros/src"] {
        let files = Crate::read(folder);
        let mut left = files.dependencies();
        assert!(left.values().any(|used| !used.is_empty()), "no imports were found in {folder}");
        // Without a circle, taking away the files that use no other, or that no other uses, ends with none.
        loop {
            let is_inside = |module: &Module, used: &BTreeSet<Module>| {
                used.iter().any(|other| left.contains_key(other)) && left.values().any(|used| used.contains(module))
            };
            let ends: Vec<_> = left.iter().filter(|(module, used)| !is_inside(module, used)).map(|it| *it.0).collect();
            if ends.is_empty() {
                break;
            }
            ends.into_iter().for_each(|module| _ = left.remove(module));
        }
        assert!(left.is_empty(), "a circle in {folder}: {:?}", Vec::from_iter(left.keys().map(|it| it.join("::"))));
    }
}
