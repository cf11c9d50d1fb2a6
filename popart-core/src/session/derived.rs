//! Packed and folded forms of weights, which all the programs and forks of a session share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use popart_kernels::ThreadPool;
use rustc_hash::FxHashMap;

use super::store::{Catalogue, Store};
use crate::program::{BufferId, Program, Storage};
use crate::runtime::Executable;
use crate::types::{Result, TensorData, Unpack, lock};

/// A derived buffer. It lives as long as a program uses it.
pub(super) struct Derived {
    executable: Executable,
    sources: Vec<Ingredient>,
    /// The variables that it depends on, directly or not.
    variables: Vec<usize>,
    values: Mutex<Versions>,
}

/// A derived buffer's value, and the versions of the variables that it was made from.
struct Version {
    data: TensorData,
    versions: Vec<u64>,
}

/// A derived buffer has a value for each set of weights that forks have been given.
#[derive(Default)]
struct Versions {
    /// Each lives while a session holds it.
    all: Vec<Weak<Version>>,
    /// This one is kept for the forks to come, since those of a server may each live for one request.
    latest: Option<Arc<Version>>,
}

/// The values that one session uses, by their buffers' addresses. It finds them with no lock.
#[derive(Default)]
pub(super) struct Held(FxHashMap<usize, (Weak<Derived>, Arc<Version>)>);

impl Held {
    /// A buffer's value for the weights in `store`, made now unless a session has it already.
    pub fn value(&mut self, derived: &Arc<Derived>, store: &Store, pool: &ThreadPool) -> Result<TensorData> {
        let address = Arc::as_ptr(derived).addr();
        if let Some((_, value)) = self.0.get(&address).filter(|(_, value)| derived.is_current(value, store)) {
            return Ok(value.data.clone());
        }
        // What is stale goes first, so that both are never held.
        self.0.remove(&address);
        let mut values = lock(&derived.values);
        values.all.retain(|value| value.strong_count() > 0);
        let found = values.all.iter().filter_map(Weak::upgrade).find(|value| derived.is_current(value, store));
        let value = match found {
            Some(value) => value,
            None => {
                values.latest = None;
                let value = Arc::new(self.make(derived, store, pool)?);
                values.all.push(Arc::downgrade(&value));
                values.latest.insert(value).clone()
            }
        };
        self.0.insert(address, (Arc::downgrade(derived), value.clone()));
        Ok(value.data.clone())
    }

    fn make(&mut self, derived: &Derived, store: &Store, pool: &ThreadPool) -> Result<Version> {
        let read = |source: &Ingredient| match source {
            Ingredient::Variable(number) => store.slots[*number].data.get(),
            Ingredient::Constant(data) => Ok(data.clone()),
            Ingredient::Derived(derived) => self.value(derived, store, pool),
        };
        let sources = derived.sources.iter().map(read).collect::<Result<Vec<_>>>()?;
        let data = derived.executable.call(&sources, pool, &AtomicBool::new(false))?.remove(0);
        Ok(Version { data, versions: derived.versions(store).collect() })
    }

    /// Lets go of the values that no program uses any more.
    pub fn prune(&mut self) {
        self.0.retain(|_, (derived, _)| derived.strong_count() > 0);
    }
}

enum Ingredient {
    Variable(usize),
    Constant(TensorData),
    Derived(Arc<Derived>),
}

impl Derived {
    /// The number of the variable that it is a lossless packing of, and the way back to that.
    pub fn stands_for(&self) -> Option<(usize, Unpack)> {
        let [Ingredient::Variable(number)] = self.sources[..] else { return None };
        Some((number, self.executable.inverse()?))
    }

    /// The size of a value.
    pub fn bytes(&self) -> usize {
        let outputs = self.executable.program.buffers.iter().filter(|it| matches!(it.storage, Storage::Output(_)));
        outputs.map(|output| output.info.bytes()).sum()
    }

    fn versions(&self, store: &Store) -> impl Iterator<Item = u64> {
        self.variables.iter().map(|&number| store.slots[number].data.version())
    }

    fn is_current(&self, value: &Version, store: &Store) -> bool {
        self.versions(store).eq(value.versions.iter().copied())
    }
}

/// Finds the derived buffers that programs have in common.
#[derive(Default)]
pub(super) struct Derivations(FxHashMap<Vec<SourceKey>, Vec<Weak<Derived>>>);

#[derive(PartialEq, Eq, Hash)]
enum SourceKey {
    Variable(usize),
    Constant(TensorData),
    /// Its address, which stays its own while what is derived from it lives.
    Derived(usize),
}

impl Derivations {
    /// The derived buffers of a program. `plan` is given the program of each that is new.
    pub fn link(
        &mut self,
        program: &Program,
        catalogue: &Catalogue,
        plan: impl Fn(&Arc<Program>) -> Result<Executable>,
    ) -> Result<FxHashMap<BufferId, Arc<Derived>>> {
        let (mut linked, mut has_grown) = (FxHashMap::<BufferId, Arc<Derived>>::default(), false);
        for (id, buffer) in program.buffers() {
            let Storage::Derived(derivation) = &buffer.storage else { continue };
            let (mut sources, mut keys, mut variables) = (Vec::new(), Vec::new(), Vec::new());
            for source in &derivation.sources {
                let (source, key) = match &program[*source].storage {
                    Storage::Variable { name, .. } => {
                        let number = *variables.push_mut(catalogue.numbers[name]);
                        (Ingredient::Variable(number), SourceKey::Variable(number))
                    }
                    Storage::Constant(data) => (Ingredient::Constant(data.clone()), SourceKey::Constant(data.clone())),
                    _ => {
                        let derived = &linked[source];
                        variables.extend(&derived.variables);
                        (Ingredient::Derived(derived.clone()), SourceKey::Derived(Arc::as_ptr(derived).addr()))
                    }
                };
                sources.push(source);
                keys.push(key);
            }
            let known = self.0.entry(keys).or_default();
            let found = known.iter().filter_map(Weak::upgrade).find(|it| it.executable.program == derivation.program);
            let derived = match found {
                Some(derived) => derived,
                None => {
                    let (executable, values) = (plan(&derivation.program)?, Mutex::default());
                    let derived = Arc::new(Derived { executable, sources, variables, values });
                    known.push(Arc::downgrade(&derived));
                    has_grown = true;
                    derived
                }
            };
            linked.insert(id, derived);
        }
        if has_grown {
            self.0.values_mut().for_each(|known| known.retain(|derived| derived.strong_count() > 0));
            self.0.retain(|_, known| !known.is_empty());
        }
        Ok(linked)
    }
}
