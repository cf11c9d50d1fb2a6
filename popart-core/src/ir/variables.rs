//! Tensors that outlive a run: weights, buffers and state.
//!
//! A tensor never changes. Assigning to a variable gives it a next value, which [`current`] finds from any earlier one.

use std::fmt;
use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};

use ndarray::{ArrayBase, Data, Dimension};

use super::recorder::{self, Outer, Recorder};
use super::tensor::Handle;
use super::{Kind, Tensor, TensorId, apply, constant, or_fail, primitive};
use crate::primitives::{Function, Primitive};
use crate::types::{
    DataType, Element, Error, Origin, RemoteBuffer, Result, Stored, TensorData, TensorInfo, bail, catch_panic, ensure,
    lock,
};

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
#[derive(Debug)]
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
            Source::Data(data) => lock(data).get(),
            Source::Rule(rule) => {
                catch_panic(|| rule(self.whole(), key)).and_then(|data| self.check(data.info()).map(|()| data))
            }
        };
        make().map_err(|error| error.at(&self.origin))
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

    fn check(&self, initial: &TensorInfo) -> Result<()> {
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
    source: Source,
    /// The entry of a remote buffer that the value is put in, and stays in, if it isn't on the device.
    pub(crate) home: Option<(RemoteBuffer, usize)>,
    /// The value's type and shape, if the variable holds only one replica's shard of it.
    pub(crate) whole: Option<TensorInfo>,
    /// Whether the variable is a mask or another fixed table, which is trained only on request.
    pub(crate) is_frozen: bool,
    /// Whether a file of weights may leave it out.
    pub(crate) is_optional: bool,
    /// Whether a run that fails must leave it as it was, even if it is `state`.
    pub(crate) is_atomic: bool,
}

type Rule = dyn Fn(&TensorInfo, u64) -> Result<TensorData> + Send + Sync;

#[derive(Clone)]
enum Source {
    Data(Arc<Mutex<Stored>>),
    Rule(Arc<Rule>),
}

impl Init {
    /// An initialiser that is given the variable's type and shape, and a key made from the seed and its name.
    pub fn from_fn(rule: impl Fn(&TensorInfo, u64) -> Result<TensorData> + Send + Sync + 'static) -> Self {
        Self::of(Source::Rule(Arc::new(rule)))
    }

    fn of(source: Source) -> Self {
        Self { source, home: None, whole: None, is_frozen: false, is_optional: false, is_atomic: false }
    }

    /// The array, if it is one. Clones share it, so its form may change but never its value.
    pub(crate) fn data(&self) -> Option<MutexGuard<'_, Stored>> {
        if let Source::Data(data) = &self.source { Some(lock(data)) } else { None }
    }
}

impl From<TensorData> for Init {
    fn from(data: TensorData) -> Self {
        Self::of(Source::Data(Arc::new(Mutex::new(data.into()))))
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

/// Declares a variable under the enclosing `as "…"`s, and gives its value from before the run.
#[track_caller]
pub fn variable(kind: VariableKind, name: &str, info: TensorInfo, init: impl Into<Init>) -> Tensor {
    let (location, init) = (Location::caller(), init.into());
    let declared = recorder::with(|recorder| {
        let name = if kind == VariableKind::Random { name.into() } else { recorder.scoped(name) };
        match recorder.variable_numbers.get(&name) {
            Some(&number) if kind == VariableKind::Random => Ok(recorder.current(number)),
            _ => recorder.declare(Variable { name, kind, info, init, origin: recorder.origin("", location) }),
        }
    });
    or_fail(declared.flatten()).unwrap_or(Tensor::POISONED)
}

/// Every variable so far, with its value from before the run.
pub fn variables() -> Vec<(Arc<Variable>, Tensor)> {
    let list = recorder::with(|recorder| {
        let main = &recorder.frames[0];
        let handle = |variable: &Variable, id| version(main.id, id, recorder.variable_numbers[&variable.name]);
        main.graph.variables().map(|(variable, id)| (variable.clone(), handle(variable, id))).collect()
    });
    list.unwrap_or_default()
}

/// The latest value of the variable that `tensor` is a value of. Any other tensor is its own latest value.
pub fn current(tensor: Tensor) -> Tensor {
    let Handle::Value { variable: Some(number), .. } = tensor.0 else { return tensor };
    recorder::activate_for([tensor]);
    let latest = recorder::with(|recorder| recorder.number_of(tensor).ok().map(|_| recorder.current(number)));
    latest.ok().flatten().unwrap_or(tensor)
}

/// Makes `value` the next value of the variable that `target` is a value of, and gives it back as that.
#[track_caller]
pub fn assign(target: Tensor, value: Tensor) -> Tensor {
    let location = Location::caller();
    let value = match value.scalar() {
        Some(_) => primitive(Primitive::Broadcast(target.dims()), &[value.typed(Some(target.data_type()))]),
        None => value,
    };
    recorder::activate_for([target]);
    let assigned = recorder::with(|recorder| recorder.assign(recorder.number_of(target)?, value, location));
    or_fail(assigned.flatten()).unwrap_or(Tensor::POISONED)
}

/// A `u64[2]` for [`Primitive::RandomBits`] that differs from draw to draw, and from run to run.
#[track_caller]
pub fn random_key() -> Tensor {
    let first = Init::from_fn(|_, seed| TensorData::from_slice([2], &[seed, 0]));
    let key = variable(VariableKind::Random, RANDOM_KEY, TensorInfo::new(DataType::U64, [2]), first);
    assign(key, primitive(Primitive::Map(Function::Add), &[key, constant(ndarray::array![0u64, 1])]));
    key
}

fn version(frame: recorder::FrameId, id: TensorId, number: NonZeroU32) -> Tensor {
    Tensor(Handle::Value { frame, id, variable: Some(number) })
}

impl Recorder {
    pub(super) fn declaration(&self, number: NonZeroU32) -> &Arc<Variable> {
        &self.variables[number.get() as usize - 1]
    }

    fn number_of(&self, tensor: Tensor) -> Result<NonZeroU32> {
        match tensor.0 {
            Handle::Value { variable: Some(number), .. } if number.get() as usize <= self.variables.len() => Ok(number),
            _ => Err(Error::new("only a var, a buffer or a state can be assigned")),
        }
    }

    fn declare(&mut self, variable: Variable) -> Result<Tensor> {
        variable.info.check()?;
        variable.init.data().map_or(Ok(()), |data| variable.check(data.info()))?;
        if let Some(&number) = self.variable_numbers.get(&variable.name) {
            let (name, places) = (&variable.name, self.both_places(number, &variable.origin));
            bail!("the name '{name}' is made twice, {places}; set the two apart with `as \"…\"`");
        }
        self.declared_through.push(self.scope.calls.clone());
        let variable = self.variables.push_mut(Arc::new(variable)).clone();
        let number = NonZeroU32::MIN.saturating_add(self.variables.len() as u32 - 1);
        self.variable_numbers.insert(variable.name.clone(), number);
        let main = &mut self.frames[0];
        let (info, origin) = (variable.info.clone(), variable.origin.clone());
        let id = main.graph.push(Kind::Variable(variable.clone()), &[], vec![info], origin).outputs[0];
        // An input or another tensor may have the name already. The variable is still found by it in the session.
        main.graph.names.entry(variable.name.clone()).or_insert(id);
        main.assigned.insert(number, id);
        Ok(self.current(number))
    }

    /// Where a variable was declared before, and is now. If one line declares both, what differs is a call that led to it.
    fn both_places(&self, earlier: NonZeroU32, now: &Origin) -> String {
        let first = &self.declaration(earlier).origin.source;
        let mut calls = self.declared_through[earlier.get() as usize - 1].iter().zip(&self.scope.calls);
        match calls.find(|(first, second)| first != second) {
            _ if *first != now.source => format!("here and at {first}"),
            Some((first, second)) => format!("through the calls at {first} and at {second}"),
            None => "by this line running twice".into(),
        }
    }

    pub(super) fn current(&mut self, number: NonZeroU32) -> Tensor {
        let info = self.declaration(number).info.clone();
        let latest = self.frame().assigned.get(&number).copied();
        let id = latest.unwrap_or_else(|| self.capture(Outer::Variable(number), info));
        version(self.frame().id, id, number)
    }

    /// In a subgraph the value is only noted, and the node that runs the subgraph passes it out.
    pub(super) fn assign(
        &mut self,
        number: NonZeroU32,
        value: Tensor,
        location: &'static Location<'static>,
    ) -> Result<Tensor> {
        let (id, kind) = (self.resolve(value)?, Kind::Assign(self.declaration(number).clone()));
        apply::infer(&kind, &self.frame().graph.infos(&[id]))?;
        if self.frames.len() == 1 {
            self.push(kind, &[value], Vec::new(), self.origin("assign", location))?;
        }
        self.frame().assigned.insert(number, id);
        Ok(self.current(number))
    }
}
