//! A vertex's settings, before it joins a compute set.

use std::any::Any;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::binder::Number;
use super::{Declaration, FieldKind, Form, Instance};
use crate::tiles::View;
use crate::types::{DataType, Element, Result, bail};

/// A vertex whose fields are being connected, each to a `C`.
#[derive(Clone)]
pub struct Wiring<C> {
    pub(in crate::tiles) declaration: &'static Declaration,
    pub(in crate::tiles) tile: Option<usize>,
    /// For each field.
    pub(in crate::tiles) settings: Vec<Setting<C>>,
}

/// What a field has been given.
#[derive(Clone)]
pub enum Setting<C> {
    /// Nothing yet.
    Missing,
    /// More than one thing.
    Repeated,
    /// Elements.
    Tensor(C),
    /// A value.
    State(Arc<dyn Any + Send + Sync>),
}

impl<C> Wiring<C> {
    /// A vertex with no tile and nothing connected.
    pub fn new(declaration: &'static Declaration) -> Self {
        let settings = declaration.instances[0].fields.iter().map(|_| Setting::Missing).collect();
        Self { declaration, tile: None, settings }
    }

    /// Maps the vertex.
    pub fn on_tile(self, tile: usize) -> Self {
        Self { tile: Some(tile), ..self }
    }

    /// Connects the field of this number.
    #[track_caller]
    pub fn connect(self, field: usize, to: impl Connect<C>) -> Self {
        self.with(field, Setting::Tensor(to.connect()))
    }

    /// Sets the state of this number.
    pub fn set<S: Copy + Send + Sync + 'static>(self, field: usize, value: S) -> Self {
        self.with(field, Setting::State(Arc::new(value)))
    }

    /// Sets state whose type is a parameter of the vertex, and so isn't known yet.
    pub fn set_number(self, field: usize, value: impl Element) -> Self {
        self.with(field, Setting::State(Arc::new(Number::new(value))))
    }

    fn with(mut self, field: usize, setting: Setting<C>) -> Self {
        let is_first = matches!(self.settings[field], Setting::Missing);
        self.settings[field] = if is_first { setting } else { Setting::Repeated };
        self
    }

    /// Replaces each connection, given the name of its field.
    pub(in crate::tiles) fn map<D>(self, mut change: impl FnMut(&str, C) -> D) -> Wiring<D> {
        let fields = self.declaration.instances[0].fields.iter().zip(self.settings);
        let settings = fields.map(|(field, setting)| match setting {
            Setting::Missing => Setting::Missing,
            Setting::Repeated => Setting::Repeated,
            Setting::Tensor(connection) => Setting::Tensor(change(field.name, connection)),
            Setting::State(value) => Setting::State(value),
        });
        Wiring { declaration: self.declaration, tile: self.tile, settings: settings.collect() }
    }
}

impl Wiring<Connection> {
    /// The instance whose element types are those of what is connected.
    pub(in crate::tiles) fn instance(&self) -> Result<&'static Instance> {
        // Each connected field narrows down the instances that fit.
        let mut candidates: smallvec::SmallVec<[_; 4]> = self.declaration.instances.iter().collect();
        for (index, setting) in self.settings.iter().enumerate() {
            let name = candidates[0].fields[index].name;
            let view = match (setting, candidates[0].fields[index].kind) {
                (Setting::Missing, FieldKind::State(_)) => bail!("field '{name}' isn't set"),
                (Setting::Missing, _) => bail!("field '{name}' isn't connected"),
                (Setting::Repeated, _) => bail!("field '{name}' is given more than once"),
                (Setting::Tensor(Connection { view: Some(view), .. }), _) => view,
                _ => continue,
            };
            let info = &view.get().map_err(|error| error.context(format_args!("field '{name}'")))?.info;
            let takes = |instance: &Instance| match instance.fields[index].kind {
                FieldKind::Tensor(.., data_type) => Some(data_type),
                FieldKind::State(_) => None,
            };
            if !candidates.iter().any(|instance| takes(instance) == Some(info.data_type())) {
                let mut allowed: Vec<_> = candidates.iter().filter_map(|it| takes(it)).map(DataType::name).collect();
                allowed.sort_unstable();
                allowed.dedup();
                bail!("field '{name}' takes {}, but is connected to {info}", allowed.join(" or "));
            }
            candidates.retain(|instance| takes(instance) == Some(info.data_type()));
        }
        Ok(candidates[0])
    }
}

/// What a field can be connected to.
#[diagnostic::on_unimplemented(
    message = "a vertex's field can't be connected to `{Self}`",
    note = "in a graph it takes a `View`, a `&View` or a `Vec<View>`, and in `test_vertex` a reference to elements"
)]
pub trait Connect<C> {
    /// The connection.
    #[track_caller]
    fn connect(self) -> C;
}

/// The views that a field is connected to, as one.
#[derive(Clone)]
pub struct Connection {
    /// The elements, unless the list of views is empty.
    pub(in crate::tiles) view: Option<View>,
    /// If it is a list, where each row starts and the last ends.
    pub(in crate::tiles) rows: Option<Vec<usize>>,
}

impl Connection {
    /// Where rows of these lengths start, and where the last ends.
    pub(in crate::tiles) fn bounds(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut bounds = vec![0];
        lengths.for_each(|length| bounds.push(bounds[bounds.len() - 1] + length));
        bounds
    }

    pub(in crate::tiles) fn elements(&self) -> usize {
        self.view.as_ref().map_or(0, View::elements)
    }

    /// Checks that it suits a field of this form, and gives the bounds of the rows of a ragged one.
    pub(in crate::tiles) fn rows_as(&self, form: Form) -> Result<Cow<'_, [usize]>> {
        let shape = self.view.as_ref().map_or(&[][..], View::shape);
        match (form, &self.rows) {
            (Form::Ragged, Some(rows)) => Ok(rows.into()),
            (Form::Ragged, None) if let [count, _, ..] = *shape => {
                let width: usize = shape[1..].iter().product();
                Ok((0..=count).map(|row| row * width).collect())
            }
            (Form::Ragged, None) => {
                bail!("is ragged, and needs a list of vectors or two axes, not the shape {shape:?}")
            }
            (_, Some(_)) => bail!("isn't ragged, but is connected to a list of vectors"),
            (Form::Scalar, None) if self.elements() != 1 => {
                bail!("is a scalar, but is connected to the shape {shape:?}")
            }
            (_, None) => Ok(Cow::Borrowed(&[])),
        }
    }

    /// The same elements along one axis, with the rows that a field of this form sees, ready to be split into parts.
    pub(in crate::tiles) fn flattened(&self, form: Form) -> Result<Self> {
        let rows = self.rows_as(form)?;
        Ok(Self { view: self.view.as_ref().map(View::flatten), rows: (form == Form::Ragged).then(|| rows.to_vec()) })
    }

    /// How many rows there are, or else elements.
    pub(in crate::tiles) fn items(&self) -> usize {
        self.rows.as_ref().map_or_else(|| self.elements(), |rows| rows.len() - 1)
    }

    /// Some of the items of a flattened connection.
    pub(in crate::tiles) fn part(&self, items: Range<usize>) -> Self {
        let rows = self.rows.as_ref().map(|rows| &rows[items.start..=items.end]);
        let elements = rows.map_or(items, |rows| rows[0]..rows[rows.len() - 1]);
        let rows = rows.map(|rows| rows.iter().map(|bound| bound - elements.start).collect());
        Self { view: self.view.as_ref().map(|view| view.slice(elements)), rows }
    }
}

impl Connect<Connection> for View {
    fn connect(self) -> Connection {
        Connection { view: Some(self), rows: None }
    }
}

impl Connect<Connection> for &View {
    fn connect(self) -> Connection {
        self.clone().connect()
    }
}

impl Connect<Connection> for Vec<View> {
    fn connect(self) -> Connection {
        let rows: Vec<_> = self.iter().map(View::flatten).collect();
        let view = if rows.is_empty() { None } else { Some(View::concat(&rows, 0)) };
        Connection { view, rows: Some(Connection::bounds(rows.iter().map(View::elements))) }
    }
}
