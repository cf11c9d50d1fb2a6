//! Packed and folded forms of weights, which all the programs and forks of a session share.

use std::sync::{Arc, Mutex, Weak};

use popart_kernels::Pool;
use rustc_hash::FxHashMap;

use super::lock;
use super::store::{Catalogue, Store};
use crate::program::{BufferId, Kernel, Program, Storage, run_kernel};
use crate::types::{Result, TensorData, TensorInfo, Unpack, catch_panic};

/// A derived buffer. It lives as long as a program uses it.
pub(super) struct Derived {
    kernel: Arc<dyn Kernel>,
    info: TensorInfo,
    sources: Vec<Source>,
    /// The variables that it depends on, directly or not.
    variables: Vec<usize>,
    /// Its value, and the versions of those variables that it was made from.
    value: Mutex<Option<(TensorData, Vec<u64>)>>,
}

enum Source {
    Variable(usize),
    Constant(TensorData),
    Derived(Arc<Derived>),
}

impl Derived {
    /// The number of the variable that it is a lossless packing of, and the way back to that.
    pub fn stands_for(&self) -> Option<(usize, Unpack)> {
        let [Source::Variable(number)] = self.sources[..] else { return None };
        Some((number, self.kernel.inverse()?))
    }

    /// Its value for the weights in `store`, made now unless it was made for those last.
    pub fn value(&self, store: &Store, pool: &Pool) -> Result<TensorData> {
        let versions = || self.variables.iter().map(|&number| store.slots[number].version);
        let mut value = lock(&self.value);
        if let Some((data, _)) = value.as_ref().filter(|(_, made_from)| versions().eq(made_from.iter().copied())) {
            return Ok(data.clone());
        }
        *value = None;
        let read = |source: &Source| match source {
            Source::Variable(number) => store.slots[*number].data.get(),
            Source::Constant(data) => Ok(data.clone()),
            Source::Derived(derived) => derived.value(store, pool),
        };
        let sources = self.sources.iter().map(read).collect::<Result<Vec<_>>>()?;
        let reads: Vec<_> = sources.iter().map(TensorData::bytes).collect();
        let data = catch_panic(|| run_kernel(&*self.kernel, &reads, self.info.clone(), pool))?;
        Ok(value.insert((data, versions().collect())).0.clone())
    }
}

/// Finds the derived buffers that programs have in common.
#[derive(Default)]
pub(super) struct Derivations(FxHashMap<(String, Vec<SourceKey>), Weak<Derived>>);

#[derive(PartialEq, Eq, Hash)]
enum SourceKey {
    Variable(usize),
    Constant(TensorData),
    /// Its address, which stays its own while what is derived from it lives.
    Derived(usize),
}

impl Derivations {
    /// The derived buffers of a program.
    pub fn link(&mut self, program: &Program, catalogue: &Catalogue) -> FxHashMap<BufferId, Arc<Derived>> {
        self.0.retain(|_, derived| derived.strong_count() > 0);
        let mut linked = FxHashMap::<BufferId, Arc<Derived>>::default();
        for (id, buffer) in program.buffers() {
            let Storage::Derived(derivation) = &buffer.storage else { continue };
            let (mut sources, mut keys, mut variables) = (Vec::new(), Vec::new(), Vec::new());
            for source in &derivation.sources {
                let (source, key) = match &program[*source].storage {
                    Storage::Variable { name, .. } => {
                        let number = *variables.push_mut(catalogue.numbers[name]);
                        (Source::Variable(number), SourceKey::Variable(number))
                    }
                    Storage::Constant(data) => (Source::Constant(data.clone()), SourceKey::Constant(data.clone())),
                    _ => {
                        let derived = &linked[source];
                        variables.extend(&derived.variables);
                        (Source::Derived(derived.clone()), SourceKey::Derived(Arc::as_ptr(derived).addr()))
                    }
                };
                sources.push(source);
                keys.push(key);
            }
            let known = self.0.entry((derivation.key.clone(), keys)).or_default();
            let (kernel, info) = (derivation.kernel.clone(), buffer.info.clone());
            let derived = known
                .upgrade()
                .unwrap_or_else(|| Arc::new(Derived { kernel, info, sources, variables, value: Mutex::new(None) }));
            *known = Arc::downgrade(&derived);
            linked.insert(id, derived);
        }
        linked
    }
}
