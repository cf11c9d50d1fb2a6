//! Spreading one kind of vertex evenly over a tensor.

use std::ops::Range;
use std::panic::Location;

use super::TileGraph;
use crate::tiles::machine::grid::AxisSplit;
use crate::tiles::machine::mapping::VECTOR_BYTES;
use crate::tiles::machine::work::{WORKERS, Workers};
use crate::tiles::vertex::{Connection, FieldKind, Form, Instance, Setting, Wiring};
use crate::types::{Error, Result, bail, ensure};

impl TileGraph {
    /// Runs a vertex over all of its views, in parts: `graph.spread(Scale::vertex().x(&x).out(&y).factor(2.0))`.
    ///
    /// Vector fields are split between elements and ragged ones between rows, so all must have equally many of those.
    /// Every part gets the scalars and the state. A part runs on the tile that holds its share of the first field that
    /// is written, which is mapped linearly if it has no mapping yet, and a tile's workers share its parts.
    #[track_caller]
    pub fn spread(&mut self, vertex: impl Into<Wiring<Connection>>) {
        let (wiring, line) = (vertex.into(), Location::caller());
        let name = wiring.declaration.name;
        let blame = |error: Error| error.context(format_args!("vertex {name}"));
        let set = self.add_compute_set(name);
        self.attempt(|graph| {
            let whole = Whole::new(wiring).map_err(blame)?;
            let parts = graph.parts(&whole).map_err(blame)?;
            parts.into_iter().try_for_each(|(items, tile)| graph.place(set, &whole.part(items).on_tile(tile), line))
        });
        self.execute(set);
    }

    /// The items of each vertex, and its tile.
    fn parts(&mut self, whole: &Whole) -> Result<Vec<(Range<usize>, usize)>> {
        let Connection { view: Some(view), rows } = &whole.first_written else { return Ok(Vec::new()) };
        let elements = self.own(view)?;
        if self.is_unmapped(elements) {
            self.map_linearly(view);
        }
        // A row goes with its first element, and empty rows at the end with the last.
        let item = |element: usize| match rows {
            Some(_) if element == view.elements() => whole.first_written.items(),
            Some(rows) => rows.partition_point(|&start| start < element),
            None => element,
        };
        let grain = if rows.is_some() { 1 } else { VECTOR_BYTES / view.data_type().size() };
        let workers = if whole.instance.workers == Workers::One { WORKERS } else { 1 };
        let mut parts = Vec::new();
        for (held, tile) in self.mapping_of(elements)? {
            let (first, end) = (item(held.start), item(held.end));
            let split = AxisSplit::even(end - first, grain, workers, 0);
            let ranges = (0..split.parts).map(|part| split.part(part)).filter(|part| !part.is_empty());
            parts.extend(ranges.map(|part| (first + part.start..first + part.end, tile)));
        }
        Ok(parts)
    }
}

/// A vertex that is connected to whole tensors.
struct Whole {
    instance: &'static Instance,
    /// Its connections are flattened.
    wiring: Wiring<Connection>,
    /// The first that is written.
    first_written: Connection,
}

impl Whole {
    fn new(mut wiring: Wiring<Connection>) -> Result<Self> {
        ensure!(wiring.tile.is_none(), "`spread` chooses the tiles, so it can't be given one");
        let instance = wiring.instance()?;
        let mut split = Vec::new();
        for (field, setting) in instance.fields.iter().zip(&mut wiring.settings) {
            let (FieldKind::Tensor(direction, form, _), Setting::Tensor(connection)) = (field.kind, setting) else {
                continue;
            };
            if form == Form::Scalar {
                ensure!(!direction.writes(), "field '{}' is a scalar, which every part would write", field.name);
            } else {
                let flattened = connection.flattened(form);
                *connection = flattened.map_err(|error| error.reworded(|it| format!("field '{}' {it}", field.name)))?;
                split.push((field.name, direction, connection.clone()));
            }
        }
        let Some((first, _, first_written)) = split.iter().find(|(_, direction, _)| direction.writes()) else {
            bail!("it writes no field to spread it over")
        };
        if let Some((name, _, other)) = split.iter().find(|(.., other)| other.items() != first_written.items()) {
            let (expected, found) = (first_written.items(), other.items());
            bail!(
                "fields '{first}' and '{name}' can't be cut alike: they have {expected} and {found} elements or rows"
            );
        }
        Ok(Self { instance, wiring, first_written: first_written.clone() })
    }

    fn part(&self, items: Range<usize>) -> Wiring<Connection> {
        let settings = self.instance.fields.iter().zip(&self.wiring.settings).map(|pair| match (pair.0.kind, pair.1) {
            (FieldKind::Tensor(_, Form::Vector | Form::Ragged, _), Setting::Tensor(connection)) => {
                Setting::Tensor(connection.part(items.clone()))
            }
            (_, shared) => shared.clone(),
        });
        Wiring { settings: settings.collect(), ..self.wiring }
    }
}
