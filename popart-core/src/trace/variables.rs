//! Declaring and assigning variables.
//!
//! A tensor never changes. Assigning to a variable gives it a next value, which [`current`] finds from any earlier one.

use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::Arc;

use super::infer::infer;
use super::recorder::{self, Outer, Recorder};
use super::{constant, intercept, or_fail, primitive};
use crate::ir::{FrameId, Handle, Init, Kind, RANDOM_KEY, Tensor, TensorId, Variable, VariableKind};
use crate::primitives::{Function, Primitive};
use crate::types::{DataType, Error, Origin, Result, TensorData, TensorInfo, bail};

/// Declares a variable under the enclosing `as "…"`s, and gives its value from before the run.
#[track_caller]
pub fn variable(kind: VariableKind, name: &str, info: TensorInfo, init: impl Into<Init>) -> Tensor {
    let (location, init) = (Location::caller(), init.into());
    let declare = || {
        let (mut variable, substitute) = recorder::with(|recorder| {
            let name = if kind == VariableKind::Random { name.into() } else { recorder.scoped(name) };
            let variable = Variable { name, kind, info, init, origin: recorder.origin("", location) };
            (variable, recorder.settings.substitute.clone())
        })?;
        variable.info.check()?;
        variable.distribute(super::replicas())?;
        // A `Builder` doesn't know how many groups an array must fill.
        if variable.init.grouping.is_none() || variable.init.distribution.is_some() {
            variable.init.data().map_or(Ok(()), |data| variable.check(data.info()))?;
        }
        let interceptor = intercept::active();
        interceptor.iter().for_each(|it| it.declaring(&mut variable));
        let tensor = match substitute.map_or(Ok(None), |substitute| substitute(&variable, name))? {
            Some(tensor) => tensor,
            None => recorder::with(|recorder| match recorder.variable_numbers.get(&variable.name) {
                Some(&number) if kind == VariableKind::Random => Ok(recorder.current(number)),
                Some(&number) if recorder.scope.shares => recorder.share(number, &variable),
                _ => recorder.declare(variable.clone()),
            })??,
        };
        interceptor.map_or(Ok(()), |it| it.declared(&variable, tensor)).map(|()| tensor)
    };
    or_fail(declare()).unwrap_or(Tensor::POISONED)
}

/// The value of a variable that belongs to none of the enclosing blocks, and is held as it is. The first call declares it.
pub(crate) fn global(variable: &Variable) -> Result<Tensor> {
    variable.info.check()?;
    recorder::with(|recorder| match recorder.variable_numbers.get(&variable.name) {
        Some(&number) => recorder.share(number, variable),
        None => recorder.declare(variable.clone()),
    })?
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

fn version(frame: FrameId, id: TensorId, number: NonZeroU32) -> Tensor {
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
        if let Some(&number) = self.variable_numbers.get(&variable.name) {
            let (name, places) = (&variable.name, self.both_places(number, &variable.origin));
            bail!(
                "the name '{name}' is made twice, {places}; set the two apart with `as \"…\"`, or mark the second `#[shared]` to use the same weights"
            );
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

    /// The variable that `again` declares once more.
    fn share(&mut self, number: NonZeroU32, again: &Variable) -> Result<Tensor> {
        let Variable { name, kind, info, init, .. } = &**self.declaration(number);
        if again.init.is_base && !init.is_base {
            bail!("'{name}' is shared with a model that has adapters, which must be called first to freeze it");
        }
        if (kind, info) != (&again.kind, &again.info) {
            let places = self.both_places(number, &again.origin);
            bail!(
                "'{name}' is shared, {places}, but it is a {kind} of {info} first and then a {} of {}",
                again.kind,
                again.info
            );
        }
        if init.grouping != again.init.grouping {
            let places = self.both_places(number, &again.origin);
            bail!("'{name}' is shared, {places}, but the two differ in `per_group` or `sharded`");
        }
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
        infer(&kind, &self.frame().graph.infos(&[id]))?;
        if self.frames.len() == 1 {
            self.push(kind, &[value], Vec::new(), self.origin("assign", location))?;
        }
        self.frame().assigned.insert(number, id);
        self.side_effects += 1;
        Ok(self.current(number))
    }
}
