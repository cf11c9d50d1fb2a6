//! The declarations of tensors that outlive a run: weights, buffers and state.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use ndarray::{ArrayBase, Data, Dimension};

use super::{Distribution, Grouping, Quantization, QuantizedWeight};
use crate::program::Groups;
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
        let made = match self.per_group() {
            Some(spread) => self.initial_values(spread, seed),
            None => self.fill(self.whole(), seed, 0),
        };
        made.map_err(|error| error.at(&self.origin))
    }

    /// The first values of all the groups.
    fn initial_values(&self, spread: &Distribution, seed: u64) -> Result<TensorData> {
        if let Some(axis) = self.shard_axis() {
            return spread.shards(&self.fill(&spread.unsharded(axis), seed, 0)?, axis);
        }
        let mut bytes = Vec::new();
        for group in 0..spread.count() {
            match self.fill(&spread.value, seed, group)? {
                all if *all.info() == spread.whole => return Ok(all),
                own => bytes.extend_from_slice(own.bytes()),
            }
        }
        TensorData::from_bytes(spread.whole.clone(), &bytes)
    }

    /// What the initialiser makes when it is asked for a tensor like this.
    fn fill(&self, info: &TensorInfo, seed: u64, group: usize) -> Result<TensorData> {
        let key = apart(key_of(&self.name, seed), group);
        let data = match &self.init.source {
            // A cache is mostly room.
            Fill::Zeros if self.kind == VariableKind::State => TensorData::sparse(info.clone()),
            Fill::Zeros => TensorData::zeros(info.clone()),
            Fill::Data(data) => lock(data).get(),
            Fill::Rule(rule) => catch_panic(|| rule(info, key, self.init.fans.as_deref())),
            Fill::Part(part) => part(seed),
        }?;
        self.check(data.info()).map(|()| data)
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

    /// Its type and shape as the host sees it, which are those of all that the replicas hold between them.
    pub fn whole(&self) -> &TensorInfo {
        self.init.distribution.as_ref().map_or(&self.info, |spread| &spread.whole)
    }

    /// How it lies over the replicas, if several groups of them each have a value.
    pub(crate) fn per_group(&self) -> Option<&Distribution> {
        self.init.distribution.as_deref().filter(|spread| spread.count() > 1)
    }

    /// Those of this many replicas that share a value of it.
    pub(crate) fn groups(&self, replicas: usize) -> Groups {
        self.per_group().map_or(Groups::whole(replicas), |spread| spread.groups)
    }

    /// The axis along which the groups' values are the shards of one weight, if they are.
    pub(crate) fn shard_axis(&self) -> Option<usize> {
        self.per_group().and(self.init.grouping?.axis)
    }

    /// The type and shape of that weight, or else its own.
    pub(crate) fn unsharded(&self) -> TensorInfo {
        let shards = self.per_group().zip(self.shard_axis());
        shards.map_or_else(|| self.info.clone(), |(spread, axis)| spread.unsharded(axis))
    }

    /// Checks the groups that it asks for, and divides the replicas into them once those are known.
    pub(crate) fn distribute(&mut self, replicas: Option<usize>) -> Result<()> {
        let Self { name, kind, info, init, .. } = self;
        let Some(Grouping { size, stride, axis }) = init.grouping else { return Ok(()) };
        ensure!(*kind != VariableKind::State, "'{name}' can't be `per_group`: each replica has its own `state`");
        ensure!(init.quantization.is_none(), "'{name}' can't be both `per_group` and quantised");
        if let Some(axis) = axis {
            ensure!(axis < info.rank(), "'{name}' is {info}, and has no axis {axis} to be `sharded` along");
        }
        let Some(replicas) = replicas else { return Ok(()) };
        let groups = Groups::among(replicas, size, stride).map_err(|error| error.context(format_args!("'{name}'")))?;
        if groups.size == replicas {
            init.grouping = None;
            return Ok(());
        }
        init.distribution.insert(Arc::new(Distribution::new(info, groups, replicas, false))).whole.check()
    }

    /// What a replica holds when the host has given it this value: its own part, or its own stream of random numbers.
    pub(crate) fn part_for(&self, replica: usize, mut whole: TensorData) -> Result<TensorData> {
        if let Some(spread) = &self.init.distribution {
            return spread.part(replica, &whole);
        }
        if replica > 0 && *self.name == *RANDOM_KEY {
            let key = &mut whole.as_slice_mut::<u64>()?[0];
            *key = apart(*key, replica);
        }
        Ok(whole)
    }

    pub(crate) fn check(&self, initial: &TensorInfo) -> Result<()> {
        let (name, info) = (&self.name, self.whole());
        match self.per_group() {
            Some(spread) if self.shard_axis().is_some() => {
                let (count, weight) = (spread.count(), self.unsharded());
                ensure!(
                    *initial == weight,
                    "the {count} shards of '{name}' make {weight}, but its initial value is {initial}"
                );
            }
            Some(spread @ Distribution { value, .. }) => ensure!(
                initial == info || initial == value,
                "'{name}' is {value} for each of {} groups, or {info} for all, but its initial value is {initial}",
                spread.count()
            ),
            None => ensure!(initial == info, "'{name}' is {info}, but its initial value is {initial}"),
        }
        Ok(())
    }
}

/// The key of the replica or the group that has this number. The first keeps the key as it is.
fn apart(key: u64, number: usize) -> u64 {
    key ^ (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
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
    /// The groups of replicas that are each to have a value, unless they have turned out to be one.
    pub(crate) grouping: Option<Grouping>,
    /// How the variable lies over a session's replicas, unless each has all of it.
    pub(crate) distribution: Option<Arc<Distribution>>,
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

    /// Gives each group of replicas its own value of a `var` or a `buffer`, which only its members' gradients train.
    ///
    /// A group has `group_size` members that are `stride` apart, as for [`all_reduce`](crate::ops::all_reduce()). `None` is as many
    /// as the stride allows. If there are several groups, the host's arrays have a first axis for them. A random initialiser
    /// draws anew for each group, and an array without that axis starts them all alike.
    #[must_use]
    pub fn per_group(self, group_size: impl Into<Option<usize>>, stride: usize) -> Self {
        Self {
            grouping: Some(Grouping { size: group_size.into(), stride, ..self.grouping.unwrap_or_default() }),
            ..self
        }
    }

    /// Makes the groups' values the equal shards, along `axis`, of the one weight that this initialiser makes. Such a weight can
    /// be written or loaded whole, too. Without [`per_group`](Self::per_group), each replica has a shard.
    #[must_use]
    pub fn sharded(self, axis: usize) -> Self {
        Self { grouping: Some(Grouping { axis: Some(axis), ..self.grouping.unwrap_or_default() }), ..self }
    }

    pub(crate) fn zeros() -> Self {
        Self::of(Fill::Zeros)
    }

    pub(crate) fn stored(data: Stored) -> Self {
        Self::of(Fill::Data(Arc::new(Mutex::new(data))))
    }

    fn of(source: Fill) -> Self {
        let (home, grouping, distribution, is_frozen, is_optional, is_atomic, quantization, part_of) =
            Default::default();
        Self {
            source,
            home,
            grouping,
            distribution,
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
