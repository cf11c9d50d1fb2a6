//! The declarations of tensors that outlive a run: weights, buffers and state.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use ndarray::{ArrayBase, Data, Dimension};

use super::{Quantization, QuantizedWeight};
use crate::types::{Element, Origin, RemoteBuffer, Result, Stored, TensorData, TensorInfo, catch_panic, ensure, lock};

/// The name of the variable that keys random numbers.
pub const RANDOM_KEY: &str = "popart.random_key";

/// What becomes of a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum VariableKind {
    /// It is trained and saved: `var`.
    Weight,
    /// It is saved but not trained: `buffer`.
    Buffer,
    /// It belongs to one session until that is reset: `state`.
    State,
    /// It belongs to training, and is saved in checkpoints but not with the weights.
    Optimizer,
    /// It is the session's place in its stream of random numbers.
    Random,
}

impl fmt::Display for VariableKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Weight => "var",
            Self::Buffer => "buffer",
            Self::State => "state",
            Self::Optimizer => "optimizer state",
            Self::Random => "random state",
        })
    }
}

/// A variable's declaration.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Its full name.
    pub name: Arc<str>,
    /// What becomes of it.
    pub kind: VariableKind,
    /// Its type and shape.
    pub info: TensorInfo,
    /// Its first value.
    pub init: Init,
    /// Where it is declared.
    pub origin: Origin,
}

impl Variable {
    /// Its first value, which depends on nothing but the session's seed and its own declaration.
    pub fn initial_value(&self, seed: u64) -> Result<TensorData> {
        let key = key_of(&self.name, seed);
        let make = || match &self.init.source {
            // A cache is mostly room.
            Fill::Zeros if self.kind == VariableKind::State => TensorData::sparse(self.whole().clone()),
            Fill::Zeros => TensorData::zeros(self.whole().clone()),
            Fill::Data(data) => lock(data).get(),
            Fill::Rule(rule) => {
                let data = catch_panic(|| rule(self.whole(), key, self.init.fans.as_deref()))?;
                self.check(data.info()).map(|()| data)
            }
            Fill::Part(part) => part(seed),
        };
        make().map_err(|error| error.at(&self.origin))
    }

    /// The initialisers of its codes and scales. An array is quantised now, so that they needn't keep it.
    pub(crate) fn initial_parts(&self, weight: &Arc<QuantizedWeight>) -> Result<[Init; 2]> {
        let array = self.init.data().map(|data| data.get());
        let inits = match array {
            Some(floats) => weight.quantize(&floats?)?.map(Init::from),
            None => [0, 1].map(|part| {
                let (floats, weight) = (self.clone(), weight.clone());
                let make = move |seed| Ok(weight.quantize(&floats.initial_value(seed)?)?[part].clone());
                Init::of(Fill::Part(Arc::new(make)))
            }),
        };
        Ok(inits.map(|init| Init { part_of: Some(weight.clone()), is_optional: self.init.is_optional, ..init }))
    }

    /// Its name, type and shape in the model. For a part of a quantised weight, they are that weight's.
    pub(crate) fn as_declared(&self) -> (&Arc<str>, &TensorInfo) {
        self.init.part_of.as_ref().map_or((&self.name, &self.info), |weight| (&weight.name, &weight.info))
    }

    /// Its type and shape as the host sees it, which for a shard are those of all the shards together.
    pub fn whole(&self) -> &TensorInfo {
        self.init.whole.as_ref().unwrap_or(&self.info)
    }

    /// What a replica holds when the host has given it this value: its own shard, or its own stream of random numbers.
    pub(crate) fn part_for(&self, replica: usize, mut whole: TensorData) -> Result<TensorData> {
        if self.init.whole.is_some() {
            let mut shard = TensorData::zeros(self.info.clone())?;
            let own = whole.bytes().chunks(self.info.bytes()).nth(replica).unwrap_or_default();
            shard.bytes_mut()?[..own.len()].copy_from_slice(own);
            return Ok(shard);
        }
        if replica > 0 && *self.name == *RANDOM_KEY {
            whole.as_slice_mut::<u64>()?[0] ^= (replica as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        Ok(whole)
    }

    pub(crate) fn check(&self, initial: &TensorInfo) -> Result<()> {
        let (name, info) = (&self.name, self.whole());
        ensure!(initial == info, "'{name}' is {info}, but its initial value is {initial}");
        Ok(())
    }
}

/// What a variable's initialiser draws from: FNV-1a, spelled out because a seed must give the same weights in every release.
fn key_of(name: &str, seed: u64) -> u64 {
    let bytes = seed.to_le_bytes().into_iter().chain(name.bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// The value of [`RANDOM_KEY`] in a new session.
pub fn first_random_key(seed: u64) -> Result<TensorData> {
    TensorData::from_slice([2], &[key_of(RANDOM_KEY, seed), 0])
}

/// A variable's first value: a function of `init`, or an array.
#[derive(Clone)]
pub struct Init {
    source: Fill,
    /// The entry of a remote buffer that the value is put in, and stays in, if it isn't on the device.
    pub(crate) home: Option<(RemoteBuffer, usize)>,
    /// The value's type and shape, if the variable holds only one replica's shard of it.
    pub(crate) whole: Option<TensorInfo>,
    /// Whether the variable is a mask or another fixed table, which is trained only on request.
    pub(crate) is_frozen: bool,
    /// Whether it is a weight of a model that has adapters, and so is frozen until a pattern says otherwise.
    pub(crate) is_base: bool,
    /// Whether a file of weights may leave it out.
    pub(crate) is_optional: bool,
    /// Whether a run that fails must leave it as it was, even if it is `state`.
    pub(crate) is_atomic: bool,
    /// How the declaration asks for the variable to be held.
    pub(crate) quantization: Option<Quantization>,
    /// The weight whose codes or scales the variable is.
    pub(crate) part_of: Option<Arc<QuantizedWeight>>,
    /// Whether the value is scaled by the variable's fans.
    is_scaled: bool,
    fans: Option<Arc<FindFans>>,
}

/// Gives a weight's fan-in and fan-out, if they can be told.
pub(crate) type FindFans = dyn Fn() -> Option<[usize; 2]> + Send + Sync;

type Rule = dyn Fn(&TensorInfo, u64, Option<&FindFans>) -> Result<TensorData> + Send + Sync;

#[derive(Clone)]
enum Fill {
    Zeros,
    Data(Arc<Mutex<Stored>>),
    Rule(Arc<Rule>),
    /// A function of the session's seed, from which the whole weight draws under its own name.
    Part(Arc<dyn Fn(u64) -> Result<TensorData> + Send + Sync>),
}

impl Init {
    /// An initialiser that is given the variable's type and shape, and a key made from the seed and its name.
    pub fn from_fn(rule: impl Fn(&TensorInfo, u64) -> Result<TensorData> + Send + Sync + 'static) -> Self {
        Self::of(Fill::Rule(Arc::new(move |info, key, _| rule(info, key))))
    }

    /// The same, but for a `change` to the value, which keeps its type and shape.
    #[must_use]
    pub fn map(self, change: impl Fn(TensorData) -> Result<TensorData> + Send + Sync + 'static) -> Self {
        let source = self.source.clone();
        let rule = move |info: &TensorInfo, key, fans: Option<&FindFans>| match &source {
            Fill::Zeros => change(TensorData::zeros(info.clone())?),
            Fill::Data(data) => change(lock(data).get()?),
            Fill::Rule(rule) => change(rule(info, key, fans)?),
            Fill::Part(_) => unreachable!("only the compiler has a part's initialiser"),
        };
        Self { source: Fill::Rule(Arc::new(rule)), ..self }
    }

    /// Says how many inputs each output sums over, and how many outputs each input reaches, to an initialiser that scales by
    /// those. Otherwise they are read from [the weight's first use](crate::init).
    #[must_use]
    pub fn fans(self, fan_in: usize, fan_out: usize) -> Self {
        self.finding_fans(move || Some([fan_in, fan_out]))
    }

    pub(crate) fn finding_fans(self, find: impl Fn() -> Option<[usize; 2]> + Send + Sync + 'static) -> Self {
        Self { fans: Some(Arc::new(find)), ..self }
    }

    /// Whether it scales by fans, and has no way to find them.
    pub(crate) fn lacks_fans(&self) -> bool {
        self.is_scaled && self.fans.is_none()
    }

    /// As [`from_fn`](Self::from_fn), for a rule that is also given the fans, if they can be told.
    pub(crate) fn scaled(
        rule: impl Fn(&TensorInfo, u64, Option<[usize; 2]>) -> Result<TensorData> + Send + Sync + 'static,
    ) -> Self {
        let source = Fill::Rule(Arc::new(move |info, key, fans| rule(info, key, fans.and_then(|find| find()))));
        Self { is_scaled: true, ..Self::of(source) }
    }

    /// Has a session hold the variable, a matrix of `f32`, in 8 or 4 bits. It is then frozen. With `None` it stays in floats.
    #[must_use]
    pub fn quantized(self, quantization: impl Into<Option<Quantization>>) -> Self {
        Self { quantization: quantization.into(), ..self }
    }

    pub(crate) fn zeros() -> Self {
        Self::of(Fill::Zeros)
    }

    pub(crate) fn stored(data: Stored) -> Self {
        Self::of(Fill::Data(Arc::new(Mutex::new(data))))
    }

    fn of(source: Fill) -> Self {
        let (home, whole, is_frozen, is_optional, is_atomic, quantization, part_of) = Default::default();
        Self {
            source,
            home,
            whole,
            is_frozen,
            is_optional,
            is_atomic,
            quantization,
            part_of,
            is_base: false,
            is_scaled: false,
            fans: None,
        }
    }

    /// The array, if it is one. Clones share it, so its form may change but never its value.
    pub(crate) fn data(&self) -> Option<MutexGuard<'_, Stored>> {
        if let Fill::Data(data) = &self.source { Some(lock(data)) } else { None }
    }

    /// Puts something in the array's place, if this is the only clone of its model's own initialiser.
    pub(crate) fn give_up_array(&self, replacement: Stored) {
        if let Fill::Data(data) = &self.source
            && Arc::strong_count(data) == 2
        {
            *lock(data) = replacement;
        }
    }
}

impl From<TensorData> for Init {
    fn from(data: TensorData) -> Self {
        Self::stored(data.into())
    }
}

impl<S: Data<Elem: Element>, D: Dimension> From<ArrayBase<S, D>> for Init {
    fn from(array: ArrayBase<S, D>) -> Self {
        TensorData::from(array).into()
    }
}

impl<S: Data<Elem: Element>, D: Dimension> From<&ArrayBase<S, D>> for Init {
    fn from(array: &ArrayBase<S, D>) -> Self {
        TensorData::from(array).into()
    }
}

impl fmt::Debug for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Init").field(&self.data().map(|data| data.info().clone())).finish()
    }
}
