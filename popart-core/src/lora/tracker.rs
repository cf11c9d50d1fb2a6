//! Following the adapted weights through one trace of a model.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::adapter::{Adapter, Settings, View};
use super::selection::{Seen, Selection};
use crate::ir::{Control, Handle, Kind, Tensor, Variable, VariableKind};
use crate::ops::basis::converted;
use crate::primitives::{Function, Primitive};
use crate::trace::intercept::{Interceptor, intercepted, is_intercepted, prefix};
use crate::types::{Error, Result, ensure};

pub(super) struct Tracker {
    settings: Settings,
    selection: Arc<Selection>,
    /// The `as "…"`s around the model, which its patterns leave out.
    prefix: String,
    seen: RefCell<Vec<Seen>>,
    /// By the weights' names, since shared code declares a weight again.
    adapters: RefCell<FxHashMap<Arc<str>, Rc<Adapter>>>,
    views: RefCell<FxHashMap<Key, View>>,
}

/// What tells a tensor. A variable is another tensor in each subgraph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Variable(NonZeroU32),
    Value(u64),
}

fn keys(tensor: Tensor) -> impl Iterator<Item = Key> {
    let variable = if let Handle::Value { variable, .. } = tensor.0 { variable } else { None };
    variable.map(Key::Variable).into_iter().chain(tensor.key().map(Key::Value))
}

impl Tracker {
    /// Records a model's graph code with adapters.
    pub fn run(
        settings: Settings,
        selection: Arc<Selection>,
        body: impl FnOnce() -> Vec<Vec<Tensor>>,
    ) -> Result<Vec<Vec<Tensor>>> {
        if is_intercepted() {
            return Err(
                Error::new("a model that has adapters can't be adapted again: merge them first").at(&selection.origin)
            );
        }
        let (seen, adapters, views) = Default::default();
        let tracker = Rc::new(Self { settings, selection, prefix: prefix()?, seen, adapters, views });
        let outputs = intercepted(tracker.clone(), body)?;
        tracker
            .selection
            .check(&tracker.seen.borrow())
            .map(|()| outputs)
            .map_err(|error| error.at(&tracker.selection.origin))
    }

    fn view(&self, tensor: Tensor) -> Option<View> {
        keys(tensor).find_map(|key| self.views.borrow().get(&key).cloned())
    }

    fn follow(&self, tensor: Tensor, view: &View) {
        self.views.borrow_mut().extend(keys(tensor).map(|key| (key, view.clone())));
    }

    /// What stands for the result `y` of a primitive that reads one view, unless no adapter can follow it.
    fn primitive(&self, primitive: &Primitive, inputs: &[Tensor], y: Tensor) -> Result<Option<Tensor>> {
        let views = Vec::from_iter(inputs.iter().map(|&input| self.view(input)));
        let term = match (primitive, &views[..]) {
            (Primitive::MatMul, [None, Some(view)]) => view.right_term(inputs[0])?,
            (Primitive::MatMul, [Some(view), None]) => view.left_term(inputs[1])?,
            (Primitive::Gather { wrap }, [Some(view), None]) if inputs[1].dim(-1) == 1 => {
                view.look_up_term(inputs[1], *wrap)?
            }
            (_, [Some(view)]) => {
                return Ok(viewed(view.clone(), primitive, inputs[0], y).map(|view| self.follow(y, &view)).map(|()| y));
            }
            _ => return Ok(None),
        };
        Ok(Some(converted(converted(y, term.data_type()) + term, y.data_type())))
    }

    /// Refuses a view whose readers in a subgraph weren't seen. Those that were have made the subgraph capture the adapter.
    fn check_control(&self, control: &Control, inputs: &[Tensor]) -> Result<()> {
        let first_capture = inputs.len() - control.graphs()[0].captures;
        for (position, view) in inputs.iter().enumerate().filter_map(|(at, &input)| Some((at, self.view(input)?))) {
            let factor = view.adapter.first_factor()?.and_then(|factor| keys(factor).next());
            let is_seen = position >= first_capture && inputs.iter().any(|&input| keys(input).next() == factor);
            let name = &view.adapter.name;
            ensure!(is_seen, "'{name}' can't be adapted: it is passed to a subgraph that is recorded already");
        }
        Ok(())
    }
}

/// The view `y` that a primitive makes of the view `x`, if it makes one.
fn viewed(view: View, primitive: &Primitive, x: Tensor, y: Tensor) -> Option<View> {
    let shape = y.dims();
    let (lead, matrix) = shape.split_last_chunk::<2>().filter(|(lead, _)| lead.iter().all(|&length| length == 1))?;
    match primitive {
        Primitive::Reshape(_) if x.dims().ends_with(matrix) => Some(view),
        Primitive::Map(Function::Cast(to)) if to.is_float() && to.is_number() => Some(view),
        Primitive::Slice(axes) => Some(view.sliced(*axes.last_chunk()?)),
        Primitive::Transpose(order) => {
            let &[rows, columns] = order.last_chunk()?;
            (rows.min(columns) == lead.len()).then(|| if rows > columns { view.transposed() } else { view })
        }
        _ => None,
    }
}

impl Interceptor for Tracker {
    fn declaring(&self, variable: &mut Variable) {
        variable.init.is_base = variable.kind == VariableKind::Weight;
    }

    fn declared(&self, variable: &Variable, tensor: Tensor) -> Result<()> {
        // A quantised weight comes here itself, after its codes and scales.
        if variable.init.part_of.is_some() || !matches!(variable.kind, VariableKind::Weight | VariableKind::Buffer) {
            return Ok(());
        }
        let seen = Seen::new(variable.name.strip_prefix(&self.prefix).unwrap_or(&variable.name), variable);
        if self.selection.picks(&seen, variable).map_err(|error| error.at(&self.selection.origin))? {
            let new = || Rc::new(Adapter::new(variable, self.settings));
            let adapter = self.adapters.borrow_mut().entry(variable.name.clone()).or_insert_with(new).clone();
            self.follow(tensor, &View::whole(adapter));
        }
        self.seen.borrow_mut().push(seen);
        Ok(())
    }

    fn follows(&self, tensor: Tensor) -> bool {
        keys(tensor).any(|key| self.views.borrow().contains_key(&key))
    }

    fn recorded(&self, kind: &Kind, inputs: &[Tensor], outputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let result = match (kind, &outputs[..]) {
            (Kind::Control(control), _) => return self.check_control(control, inputs).map(|()| outputs),
            (Kind::Primitive(primitive), &[y]) => self.primitive(primitive, inputs, y)?,
            _ => None,
        };
        let refuse = || {
            let view = inputs.iter().find_map(|&input| self.view(input)).expect("an input is followed");
            let name = &view.adapter.name;
            Error::new(format!(
                "'{name}' can't be adapted: this reads it other than in a product with data or a look-up of rows"
            ))
        };
        result.map(|y| vec![y]).ok_or_else(refuse)
    }

    fn lost(&self, tensor: Tensor) -> Error {
        let view = self.view(tensor).expect("the tensor is followed");
        let name = &view.adapter.name;
        Error::new(format!("'{name}' can't be adapted: it is assigned, or is a result of the model or of a subgraph"))
    }
}
