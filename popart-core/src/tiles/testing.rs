//! Running one vertex on plain slices.

use std::panic::Location;
use std::sync::Arc;

use popart_kernels::{Isa, ThreadPool};

use super::TileGraph;
use super::emit::{ComputeSetKernel, estimates};
use super::vertex::{Connect, Connection, Rows, Share, Wiring};
use crate::program::{Kernel, Operands};
use crate::types::{Bits, DataType, Element, Result, TensorData, TensorInfo};

/// Runs one vertex, with the simulator's checks, and gives its cycle estimate.
///
/// The vertex is wired as for a graph, but to references: `&` for an input and `&mut` for the others, to an element, to
/// a slice, array or `Vec` of elements, or to one of `Vec`s. After an error nothing has been written.
#[track_caller]
pub fn test_vertex<'a>(vertex: impl Into<Wiring<Loan<'a>>>) -> Result<usize> {
    let (mut graph, mut loans) = (TileGraph::new(1), Vec::new());
    let location = Some(Location::caller());
    let wiring = vertex.into().map(|name, loan| {
        let view = match loan.owner {
            Some(_) => graph.add_port(name, loan.data.info().clone(), true, location),
            None => graph.add_constant_at(name, loan.data.clone(), location),
        };
        graph.set_tile_mapping(&view, 0);
        let connection = Connection { view: Some(view), rows: loan.rows.clone(), share: Share::ByForm };
        loans.push(loan);
        connection
    });
    let set = graph.add_compute_set("test");
    graph.add_vertex(set, wiring.on_tile(0));
    graph.execute(set);
    let code = graph.into_code()?;
    let kernel = ComputeSetKernel::for_host(Arc::clone(&code.sets[0]), 1);

    // Each loan is the variable of its number.
    let mut written: Vec<_> = kernel.buffers.writes.iter().map(|&index| loans[index].data.clone()).collect();
    let mut writes = written.iter_mut().map(TensorData::bytes_mut).collect::<Result<Vec<_>>>()?;
    let reads: Vec<_> = kernel.buffers.reads.iter().map(|&index| loans[index].data.bytes()).collect();
    let mut scratch = TensorData::zeros(TensorInfo::new(DataType::U8, [kernel.scratch_bytes()]))?;
    let cycles = estimates(&Vec::from_iter(code.sets[0].on_tiles()))?[0]
        .unwrap_or_else(|| code.sets[0].vertices[0].default_cycles());
    let operands = Operands { reads: &reads, shared: &[], writes: &mut writes, scratch: scratch.bytes_mut()? };
    kernel.run(operands, &ThreadPool::new(1, Isa::best()))?;
    for (&index, data) in kernel.buffers.writes.iter().zip(&written) {
        loans[index].owner.iter_mut().for_each(|store| store(data.bytes()));
    }
    Ok(cycles)
}

/// Host data that a field is wired to.
pub struct Loan<'a> {
    data: TensorData,
    rows: Option<Rows>,
    /// Takes what the vertex wrote, if the data can be written.
    owner: Option<Store<'a>>,
}

type Store<'a> = Box<dyn FnMut(&[u8]) + 'a>;

/// An element, some elements, or some `Vec`s of them.
pub trait Data {
    type Element: Element;

    fn elements(&self) -> impl Iterator<Item = &Self::Element>;

    fn elements_mut(&mut self) -> impl Iterator<Item = &mut Self::Element>;

    fn rows(&self) -> Option<Rows> {
        None
    }

    fn lend<'a>(&self) -> Loan<'a> {
        let elements = ndarray::Array::from_iter(self.elements().copied());
        Loan { data: elements.into(), rows: self.rows(), owner: None }
    }
}

impl<T: Element> Data for T {
    type Element = T;

    fn elements(&self) -> impl Iterator<Item = &T> {
        [self].into_iter()
    }

    fn elements_mut(&mut self) -> impl Iterator<Item = &mut T> {
        [self].into_iter()
    }
}

macro_rules! lists {
    ($(<$(const $N:ident)?> $vector:ty, $ragged:ty;)*) => {$(
        impl<T: Element $(, const $N: usize)?> Data for $vector {
            type Element = T;

            fn elements(&self) -> impl Iterator<Item = &T> {
                self.iter()
            }

            fn elements_mut(&mut self) -> impl Iterator<Item = &mut T> {
                self.iter_mut()
            }
        }

        impl<T: Element $(, const $N: usize)?> Data for $ragged {
            type Element = T;

            fn elements(&self) -> impl Iterator<Item = &T> {
                self.iter().flatten()
            }

            fn elements_mut(&mut self) -> impl Iterator<Item = &mut T> {
                self.iter_mut().flatten()
            }

            fn rows(&self) -> Option<Rows> {
                Some(Rows::of_lengths(self.iter().map(Vec::len)))
            }
        }
    )*};
}

lists! {
    <> [T], [Vec<T>];
    <> Vec<T>, Vec<Vec<T>>;
    <const N> [T; N], [Vec<T>; N];
}

impl<'a, D: Data + ?Sized> Connect<Loan<'a>> for &D {
    fn connect(self) -> Loan<'a> {
        self.lend()
    }
}

impl<'a, D: Data + ?Sized> Connect<Loan<'a>> for &'a mut D {
    fn connect(self) -> Loan<'a> {
        let loan = self.lend();
        let store =
            move |bytes: &[u8]| self.elements_mut().zip(Bits::from_bytes(bytes)).for_each(|(to, from)| *to = *from);
        Loan { owner: Some(Box::new(store)), ..loan }
    }
}
