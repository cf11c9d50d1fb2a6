//! Spreading one kind of vertex evenly over a tensor.

use std::panic::Location;
use std::sync::Arc;

use popart_kernels::vertices::Direction;

use super::TileGraph;
use crate::tiles::code::{Part, Spread};
use crate::tiles::machine::Mapping;
use crate::tiles::machine::mapping::{MIN_BYTES_PER_TILE, VECTOR_BYTES};
use crate::tiles::machine::work::{WORKERS, Workers};
use crate::tiles::vertex::{Connection, Field, FieldKind, Form, Rows, Setting, Share, Wiring};
use crate::tiles::view::Elements;
use crate::types::{Error, Result, bail, ensure};

impl TileGraph {
    /// Runs a vertex over all of its views, in parts: `graph.spread(Scale::vertex().x(&x).out(&y).factor(2.0))`.
    ///
    /// Vector fields are split between elements, and ragged ones and a view's [`rows`](crate::tiles::View::rows) between
    /// rows, so all must have equally many of those. Every part gets the scalars, the state and the views that are given
    /// [`whole`](crate::tiles::View::whole). Where a vertex has one row, a scalar field may have an element for each.
    ///
    /// A part runs on the tile that holds its share of the first field that is written, and a tile's workers share its
    /// parts. Written fields that have no mapping yet are mapped to suit. The CPU takes larger parts, so results mustn't
    /// depend on where they end. It keeps to single rows, and to a `MultiVertex`'s shares of a mapping of your own.
    #[track_caller]
    pub fn spread(&mut self, vertex: impl Into<Wiring<Connection>>) {
        let (wiring, line) = (vertex.into().with_scalars_by_rows(), Location::caller());
        let name = wiring.declaration.name;
        let set = self.add_compute_set(name);
        self.attempt(|graph| {
            let spread = graph.share_out(&wiring).map_err(|error| error.context(format_args!("vertex {name}")))?;
            if let Some(&(_, tile)) = spread.shares.first() {
                graph.place(set, &wiring.on_tile(tile), line)?.spread = Some(spread);
            }
            Ok(())
        });
        self.execute(set);
    }

    fn share_out(&mut self, wiring: &Wiring<Connection>) -> Result<Spread> {
        ensure!(wiring.tile.is_none(), "`spread` chooses the tiles, so it can't be given one");
        let instance = wiring.instance()?;
        let fields = instance.fields.iter().zip(&wiring.settings).map(|(field, setting)| self.cut(field, setting));
        let fields = fields.collect::<Result<Vec<_>>>()?;
        let written = || fields.iter().flatten().filter(|field| field.direction.writes());
        let Some(first) = written().next() else { bail!("it writes no field to spread it over") };
        if let Some(other) = fields.iter().flatten().find(|other| other.items.count() != first.items.count()) {
            let ([a, b], [expected, found]) = ([first.name, other.name], [first, other].map(|it| it.items.count()));
            bail!(
                "fields '{a}' and '{b}' can't be cut alike: they have {expected} and {found} elements or rows. A view's \
                 `rows()` is cut between rows, and its `whole()` goes to every part"
            );
        }

        let (shares, is_own_mapping) = self.shares(first)?;
        for Cut { view, items, .. } in written().skip(1) {
            if let Some(view) = view.as_ref().filter(|view| self.is_unplaced(view)) {
                shares.iter().for_each(|(share, tile)| self.map(view, items.elements(share.clone()), *tile));
            }
        }
        let is_multi = instance.workers == Workers::All;
        let (grain, parts, is_fixed) = match fields.iter().flatten().any(|field| field.takes_one_row) {
            true => (1, usize::MAX, true),
            false if is_multi => (first.grain, 1, is_own_mapping),
            false => (first.grain, WORKERS, false),
        };
        let fields = fields.into_iter().map(|field| field.and_then(|it| Some((it.view?, it.items)))).collect();
        Ok(Spread { fields, shares, parts, grain, is_fixed })
    }

    /// How a field is cut, unless every part gets all of it.
    fn cut(&self, field: &Field, setting: &Setting<Connection>) -> Result<Option<Cut>> {
        let (FieldKind::Tensor(direction, form, data_type), Setting::Tensor(connection)) = (field.kind, setting) else {
            return Ok(None);
        };
        let name = field.name;
        if connection.share == Share::Whole || (form == Form::Scalar && connection.share != Share::OnePerRow) {
            let what = if form == Form::Scalar { "a scalar" } else { "given whole" };
            ensure!(!direction.writes(), "field '{name}' is {what}, which every part would write");
            return Ok(None);
        }
        let blame = |error: Error| error.reworded(|it| format!("field '{name}' {it}"));
        let view = connection.view.as_ref().map(|view| self.own(view).cloned()).transpose()?;
        let elements = || Rows::Even(view.as_ref().map_or(0, |view| view.info.elements()), 1);
        let rows = connection.rows_as(form).map_err(blame)?;
        let (items, grain) = rows.map_or_else(|| (elements(), VECTOR_BYTES / data_type.size()), |rows| (rows, 1));
        Ok(Some(Cut {
            name,
            direction,
            view,
            items,
            grain,
            takes_one_row: form == Form::Vector && connection.share == Share::Rows,
        }))
    }

    /// The items that each tile holds of a field, and whether that isn't how they would be mapped by default.
    fn shares(&mut self, Cut { view, items, grain, .. }: &Cut) -> Result<(Vec<Part>, bool)> {
        let Some(view) = view.as_ref().filter(|view| view.info.elements() > 0) else { return Ok((Vec::new(), false)) };
        let (elements, size) = (view.info.elements(), view.info.data_type().size());
        let grain = if let Rows::Even(_, length) = items { grain * length } else { VECTOR_BYTES / size };
        let default = Mapping::linear_with(0, elements, MIN_BYTES_PER_TILE / size, grain, self.tiles());
        let default = Vec::from_iter(default.regions.intervals().iter().map(|it| (it.elements.clone(), it.tile)));
        if self.is_unplaced(view) {
            default.iter().for_each(|(held, tile)| self.map(view, held.clone(), *tile));
        }
        let mapping = self.mapping_of(view)?;
        // A row goes with its first element, and empty rows at the end with the last.
        let item = |element: usize| if element == elements { items.count() } else { items.before(element) };
        let shares = mapping.iter().map(|(held, tile)| (item(held.start)..item(held.end), *tile));
        Ok((shares.filter(|(share, _)| !share.is_empty()).collect(), mapping != default))
    }
}

/// A field that is cut between its items.
struct Cut {
    name: &'static str,
    direction: Direction,
    view: Option<Arc<Elements>>,
    items: Rows,
    /// The items in one of a tile's vectors, or 1 if they are rows.
    grain: usize,
    takes_one_row: bool,
}
