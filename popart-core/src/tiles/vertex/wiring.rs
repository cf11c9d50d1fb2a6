//! A vertex's settings, before it joins a compute set.

use std::sync::Arc;

use super::binder::{Number, State};
use super::{Declaration, FieldKind, Form, Instance, Rows};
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
    State(State),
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
    /// If a vector field takes one row, a scalar field that is written or has several elements takes one of those.
    pub(in crate::tiles) fn with_scalars_by_rows(mut self) -> Self {
        let fields = self.declaration.instances[0].fields.iter().zip(&mut self.settings);
        let tensors = fields.filter_map(|(field, setting)| match (field.kind, setting) {
            (FieldKind::Tensor(direction, form, _), Setting::Tensor(connection)) => Some((direction, form, connection)),
            _ => None,
        });
        let (scalars, others): (Vec<_>, Vec<_>) = tensors.partition(|(_, form, _)| *form == Form::Scalar);
        if others.iter().any(|(_, form, connection)| *form == Form::Vector && connection.share == Share::Rows) {
            for (direction, _, connection) in scalars {
                if connection.share == Share::ByForm && (direction.writes() || connection.elements() != 1) {
                    connection.share = Share::OnePerRow;
                }
            }
        }
        self
    }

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
    note = "in a graph it takes a `View`, a `&View`, a view's `rows()` or `whole()`, or a `Vec<View>`, and in `test_vertex` a reference to elements"
)]
pub trait Connect<C> {
    /// The connection.
    #[track_caller]
    fn connect(self) -> C;
}

/// The views that a field is connected to, as one.
#[derive(Clone, Debug)]
pub struct Connection {
    /// The elements, unless the list of views is empty.
    pub(in crate::tiles) view: Option<View>,
    /// The rows, if it is a list.
    pub(in crate::tiles) rows: Option<Rows>,
    pub(in crate::tiles) share: Share,
}

/// What each part of a spread vertex gets of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// Elements of a vector, rows of a ragged field, and all of a scalar.
    ByForm,
    /// Rows along the last axis.
    Rows,
    /// All of it.
    Whole,
    /// One element, as a scalar, since the vertex has one row of another field.
    OnePerRow,
}

/// How [`spread`](crate::tiles::TileGraph::spread) is to share a view out. The result connects to a field as a view does.
impl View {
    /// It is cut between its rows, which lie along the last axis. A vector field gets one row, so that each row has a
    /// vertex of its own. A ragged field gets several, which is cheaper if they are short.
    pub fn rows(&self) -> Connection {
        Connection { share: Share::Rows, ..self.connect() }
    }

    /// Every part reads all of it.
    pub fn whole(&self) -> Connection {
        Connection { share: Share::Whole, ..self.connect() }
    }
}

impl Connection {
    pub(in crate::tiles) fn elements(&self) -> usize {
        self.view.as_ref().map_or(0, View::elements)
    }

    /// Checks that it suits a field of this form, and gives its rows if it has any.
    pub(in crate::tiles) fn rows_as(&self, form: Form) -> Result<Option<Rows>> {
        let shape = self.view.as_ref().map_or(&[][..], View::shape);
        let split_at = |axis: usize| Some(Rows::Even(shape[..axis].iter().product(), shape[axis..].iter().product()));
        match (form, &self.rows) {
            (Form::Ragged, Some(rows)) => Ok(Some(rows.clone())),
            (_, Some(_)) => bail!("isn't ragged, but is connected to a list of vectors"),
            _ if self.share == Share::OnePerRow => Ok(Some(Rows::Even(self.elements(), 1))),
            (Form::Scalar, None) if self.elements() != 1 => {
                bail!("is a scalar, but is connected to the shape {shape:?}")
            }
            _ if self.share == Share::Rows => Ok(split_at(shape.len().saturating_sub(1))),
            (Form::Ragged, None) if shape.len() >= 2 => Ok(split_at(1)),
            (Form::Ragged, None) => {
                bail!("is ragged, and needs a list of vectors, `rows()` or two axes, not the shape {shape:?}")
            }
            (_, None) => Ok(None),
        }
    }
}

impl Connect<Self> for Connection {
    fn connect(self) -> Self {
        self
    }
}

impl Connect<Connection> for View {
    fn connect(self) -> Connection {
        Connection { view: Some(self), rows: None, share: Share::ByForm }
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
        Connection { view, rows: Some(Rows::of_lengths(rows.iter().map(View::elements))), share: Share::ByForm }
    }
}
