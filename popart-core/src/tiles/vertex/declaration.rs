//! What `#[vertex]` records of a vertex, and finding it by its file.

use std::env;
use std::path::{Component, Path, PathBuf};

use popart_kernels::{Isa, multiversion};

use super::binder::Binder;
use super::fields::FieldKind;
use crate::tiles::machine::work::{WORKERS, Workers};
use crate::types::{Result, bail, ensure};

/// A vertex that runs on one of a tile's six workers.
pub trait Vertex {
    /// Writes all of every `Output`. Returning `false` ends the run with an error.
    fn compute(&mut self) -> bool;
}

/// A vertex that runs on all six of a tile's workers.
pub trait MultiVertex {
    /// Does one worker's share; `worker` is below [`WORKERS`]. Between them the workers write
    /// all of every `Output`. Returning `false` ends the run with an error.
    fn compute(&mut self, worker: usize) -> bool;
}

/// A vertex as it is declared.
pub struct Declaration {
    /// The type's name.
    pub name: &'static str,
    /// Its source file, as `file!` gives it.
    pub file: &'static str,
    /// One for each choice of element types, and at least one.
    pub instances: &'static [Instance],
}

inventory::collect!(Declaration);

/// A vertex whose element types are chosen.
pub struct Instance {
    /// Its name with those types, such as `Scale<f32>`.
    pub name: &'static str,
    /// Its fields, in order.
    pub fields: &'static [Field],
    /// Who runs it.
    pub workers: Workers,
    /// Runs a batch of it, as far as the first that fails.
    pub compute: fn(&mut Binder<'_>, Isa) -> bool,
    /// The cycle estimate of the next in a batch, if it has one.
    pub cycles: fn(&mut Binder<'_>) -> Option<usize>,
}

/// A field of a vertex.
pub struct Field {
    /// Its name.
    pub name: &'static str,
    /// What it holds.
    pub kind: FieldKind,
}

/// What `#[vertex]` implements for the struct.
pub trait Fields<'a> {
    /// Its fields, in order.
    const FIELDS: &'static [Field];

    /// The struct.
    fn bind(binder: &mut Binder<'a>) -> Self;

    /// Its cycle estimate, if it has one.
    fn cycles(&self) -> Option<usize>;
}

/// A [`Vertex`] or a [`MultiVertex`]. Inference finds `ALL_WORKERS`, since a type implements only one of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no `compute`",
    note = "implement `Vertex` for it, or `MultiVertex` to run it on all six workers"
)]
pub trait Runs<const ALL_WORKERS: bool> {
    /// Calls `compute` for each worker.
    fn run(&mut self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<V: Vertex> Runs<false> for V {
    #[inline(always)]
    fn run(&mut self) -> bool {
        self.compute()
    }
}

#[diagnostic::do_not_recommend]
impl<V: MultiVertex> Runs<true> for V {
    #[inline(always)]
    fn run(&mut self) -> bool {
        // An iterator's method might not be inlined, and would then miss the instruction set.
        let mut worker = 0;
        while worker < WORKERS && self.compute(worker) {
            worker += 1;
        }
        worker == WORKERS
    }
}

/// An instance's `workers`.
pub const fn workers<V: Runs<ALL_WORKERS>, const ALL_WORKERS: bool>() -> Workers {
    if ALL_WORKERS { Workers::All } else { Workers::One }
}

/// An instance's `compute`.
#[inline(always)]
pub fn compute<'a, V: Fields<'a> + Runs<ALL_WORKERS>, const ALL_WORKERS: bool>(
    binder: &mut Binder<'a>,
    isa: Isa,
) -> bool {
    multiversion(
        isa,
        #[inline(always)]
        || {
            while binder.remaining > 0 && V::bind(binder).run() {
                binder.remaining -= 1;
            }
            binder.remaining == 0
        },
    )
}

/// An instance's `cycles`.
pub fn cycles<'a, V: Fields<'a>>(binder: &mut Binder<'a>) -> Option<usize> {
    V::bind(binder).cycles()
}

/// Checks that each of these Rust source files declares a vertex that is linked into this program.
pub fn check_codelet_files(files: &[impl AsRef<Path>]) -> Result<()> {
    for file in files.iter().map(AsRef::as_ref) {
        let extension = file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let (shown, advice) = (file.display(), "declare the vertex in Rust with #[vertex], and name that file");
        match &*extension {
            "rs" => {}
            "cpp" | "cc" | "cxx" | "c++" | "c" | "hpp" | "h" | "gp" | "s" => {
                bail!("custom_codelets: '{shown}' is C++, assembly or a Poplar object, which can't be run: {advice}")
            }
            _ => bail!("custom_codelets: '{shown}' isn't a Rust source file: {advice}"),
        }
        let mut declaring: Vec<_> = inventory::iter::<Declaration>().map(|declaration| declaration.file).collect();
        declaring.sort_unstable();
        declaring.dedup();
        ensure!(
            declaring.iter().any(|source| is_same_file(file, Path::new(source))),
            "custom_codelets: '{shown}' registered no vertex: it must use #[vertex] and be compiled into this program, \
             with `mod` or, for another crate, `use the_crate as _;` (the files that did are {declaring:?})"
        );
    }
    Ok(())
}

/// `source` is relative to the workspace that was built, which may be around the current directory or nowhere.
fn is_same_file(listed: &Path, source: &Path) -> bool {
    let here = env::current_dir().unwrap_or_default();
    if let Ok(listed) = listed.canonicalize() {
        let found: Vec<_> = here.ancestors().filter_map(|root| root.join(source).canonicalize().ok()).collect();
        if !found.is_empty() {
            return found.contains(&listed);
        }
    }
    let (listed, source) = (without_dots(listed), without_dots(source));
    listed.ends_with(&source) || source.ends_with(&listed)
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = plain.pop(),
            _ => plain.push(component),
        }
    }
    plain
}
