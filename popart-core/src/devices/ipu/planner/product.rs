//! Matrix products and convolutions, in the one form that the planner takes.

use popart_kernels::conv::ConvSpec;
use popart_kernels::{DataType, WindowAxis};

use crate::devices::ipu::layout::Reach;
use crate::tiles::machine::grid::{Cut, Cuts};

/// What an axis does in a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It counts separate products.
    Group,
    /// It is summed over.
    Depth,
    /// The left operand and the result have it.
    Row,
    /// The right operand and the result have it.
    Column,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Group, Self::Depth, Self::Row, Self::Column];
}

/// The axes that have one role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Those that may be cut.
    pub axes: Vec<usize>,
    /// The elements of further axes that are never cut.
    pub inner: usize,
    /// Each element comes up once for each of a window's taps.
    pub taps: usize,
}

impl Span {
    fn of(axes: impl IntoIterator<Item = usize>) -> Self {
        Self { axes: axes.into_iter().collect(), inner: 1, taps: 1 }
    }
}

/// An axis of an operand or of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Axis {
    length: usize,
    /// The role and the axis of it that this one is cut with.
    follows: Option<(Role, usize)>,
    /// What each element of that axis needs of this one.
    reach: Reach,
}

impl Axis {
    fn whole(length: usize) -> Self {
        Self { length, follows: None, reach: Reach::shifted(0) }
    }

    fn of(role: Role, index: usize, length: usize) -> Self {
        Self { follows: Some((role, index)), ..Self::whole(length) }
    }

    fn reaching(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    fn cut(&self, with: Cut) -> Cut {
        self.reach.cut(with, self.length)
    }
}

/// One of a product's three tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
    Result,
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Left, Self::Right, Self::Result];

    /// The role that this tensor lacks, so that tiles which differ only in it have the same block.
    pub fn lacks(self) -> Role {
        [Role::Column, Role::Row, Role::Depth][self as usize]
    }

    /// The other operand.
    pub fn other(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

/// A sum of products of two operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The type of both operands and of the result.
    pub data_type: DataType,
    /// Whether a sum runs over a window's taps only once the rest of the depth is done.
    pub sums_taps_last: bool,
    /// By [`Role`].
    spans: [Span; 4],
    /// By [`Side`], in the order of their buffers' axes.
    tensors: [Vec<Axis>; 3],
}

impl Product {
    /// A batched matrix product of buffers of these shapes, whose last two axes are swapped where `transposed`.
    pub fn matmul(data_type: DataType, shapes: [&[usize]; 2], transposed: [bool; 2]) -> Self {
        let mut product = Self {
            data_type,
            sums_taps_last: false,
            spans: Role::ALL.map(|_| Span::of([])),
            tensors: Default::default(),
        };
        let rank = shapes[0].len().max(shapes[1].len());
        let length = |side: usize, axis: usize| {
            let axis = if transposed[side] && axis + 2 >= rank { 2 * rank - 3 - axis } else { axis };
            (axis + shapes[side].len()).checked_sub(rank).map_or(1, |axis| shapes[side][axis])
        };
        for axis in 0..rank - 2 {
            match (length(0, axis), length(1, axis)) {
                (1, 1) => {}
                (length, 1) => product.push(Role::Row, length),
                (1, length) => product.push(Role::Column, length),
                (length, _) => product.push(Role::Group, length),
            }
        }
        product.push(Role::Row, length(0, rank - 2));
        product.push(Role::Depth, length(0, rank - 1));
        product.push(Role::Column, length(1, rank - 1));
        for (tensor, _) in product.tensors.iter_mut().zip(transposed).filter(|&(_, transposed)| transposed) {
            let rank = tensor.len();
            tensor.swap(rank - 2, rank - 1);
        }
        product
    }

    /// Adds an innermost axis to a role and to the tensors that have it.
    fn push(&mut self, role: Role, length: usize) {
        let axes = &mut self.spans[role as usize].axes;
        for side in Side::ALL.into_iter().filter(|side| side.lacks() != role) {
            self.tensors[side as usize].push(Axis::of(role, axes.len(), length));
        }
        axes.push(length);
    }

    /// A convolution: its input by its weights.
    pub fn conv(spec: &ConvSpec) -> Self {
        let conv = Convolution::new(spec);
        let rows = Span::of([spec.batch].into_iter().chain(conv.positions.iter().copied()));
        let depth = Span { taps: conv.taps, ..Span::of([conv.channels]) };
        let position = |axis: usize, length: usize| Axis::of(Role::Row, axis + 1, length);
        let input = conv.axes().map(|(axis, window)| position(axis, spec.spatial[axis]).reaching(Reach::under(window)));
        let output = conv.axes().map(|(axis, _)| position(axis, conv.positions[axis]));
        let tensors = [
            conv.images(Role::Row, Axis::of(Role::Depth, 0, conv.channels), input),
            conv.weights(Role::Column, Role::Depth),
            conv.images(Role::Row, Axis::of(Role::Column, 0, conv.filters), output),
        ];
        conv.product([depth, rows, Span::of([conv.filters])], tensors)
    }

    /// The transpose of a convolution: its output by its weights. A row is one stride of the input.
    pub fn conv_transpose(spec: &ConvSpec) -> Self {
        let conv = Convolution::new(spec);
        let strides = conv.axes().map(|(axis, window)| spec.spatial[axis].div_ceil(window.stride));
        let rows = Span::of([spec.batch].into_iter().chain(strides));
        let depth = Span { taps: conv.taps, ..Span::of([conv.filters]) };
        let stride = |axis: usize, length: usize| Axis::of(Role::Row, axis + 1, length);
        let output = conv.axes().map(|(axis, window)| stride(axis, conv.positions[axis]).reaching(Reach::over(window)));
        let input = conv.axes().map(|(axis, window)| stride(axis, spec.spatial[axis]).reaching(Reach::stride(window)));
        let tensors = [
            conv.images(Role::Row, Axis::of(Role::Depth, 0, conv.filters), output),
            conv.weights(Role::Depth, Role::Column),
            conv.images(Role::Row, Axis::of(Role::Column, 0, conv.channels), input),
        ];
        Self { sums_taps_last: true, ..conv.product([depth, rows, Span::of([conv.channels])], tensors) }
    }

    /// The gradient of a convolution's weights: its input by its output. Of the positions, only the first axis is cut.
    pub fn conv_weights(spec: &ConvSpec) -> Self {
        let conv = Convolution::new(spec);
        let (outer, inner) = conv.positions.split_at(conv.positions.len().min(1));
        let depth = Span { inner: inner.iter().product(), ..Span::of([spec.batch].iter().chain(outer).copied()) };
        let rows = Span { taps: conv.taps, ..Span::of([conv.channels]) };
        let position = |axis, length| if axis == 0 { Axis::of(Role::Depth, 1, length) } else { Axis::whole(length) };
        let input = conv.axes().map(|(axis, window)| position(axis, spec.spatial[axis]).reaching(Reach::under(window)));
        let output = conv.axes().map(|(axis, _)| position(axis, conv.positions[axis]));
        let tensors = [
            conv.images(Role::Depth, Axis::of(Role::Row, 0, conv.channels), input),
            conv.images(Role::Depth, Axis::of(Role::Column, 0, conv.filters), output),
            conv.weights(Role::Column, Role::Row),
        ];
        conv.product([depth, rows, Span::of([conv.filters])], tensors)
    }

    pub fn span(&self, role: Role) -> &Span {
        &self.spans[role as usize]
    }

    /// The shape in which the product sees a tensor.
    pub fn shape(&self, side: Side) -> Vec<usize> {
        self.tensors[side as usize].iter().map(|axis| axis.length).collect()
    }

    /// What the axes of one role, cut like this, contribute to the size of a tensor's largest block. Axes that are never
    /// cut count as the groups'.
    pub fn share(&self, side: Side, role: Role, cuts: &[Cut]) -> usize {
        let sizes = self.tensors[side as usize].iter().map(|axis| match axis.follows {
            Some((followed, index)) if followed == role => axis.cut(cuts[index]).largest(),
            None if role == Role::Group => axis.length,
            _ => 1,
        });
        sizes.product()
    }

    /// Each tile's block of a tensor, when each role's axes are cut like this.
    pub fn blocks(&self, side: Side, cuts: &[Cuts; 4]) -> Cuts {
        let own = self.tensors[side as usize].iter().map(|axis| match axis.follows {
            Some((role, index)) => axis.cut(cuts[role as usize][index]),
            None => Cut::whole(axis.length),
        });
        own.chain(cuts[side.lacks() as usize].iter().filter(|cut| cut.parts > 1).map(|cut| cut.shared())).collect()
    }
}

/// The sizes of one group of a convolution.
struct Convolution<'a> {
    spec: &'a ConvSpec,
    channels: usize,
    filters: usize,
    taps: usize,
    positions: Vec<usize>,
}

impl<'a> Convolution<'a> {
    fn new(spec: &'a ConvSpec) -> Self {
        Self {
            spec,
            channels: spec.channels / spec.groups,
            filters: spec.filters / spec.groups,
            taps: spec.window.iter().map(|axis| axis.size).product(),
            positions: spec.window.iter().zip(&spec.spatial).map(|(axis, &length)| axis.positions(length)).collect(),
        }
    }

    fn axes(&self) -> impl Iterator<Item = (usize, &WindowAxis)> {
        self.spec.window.iter().enumerate()
    }

    fn groups(&self) -> Axis {
        Axis::of(Role::Group, 0, self.spec.groups)
    }

    fn images(&self, batch: Role, channels: Axis, spatial: impl Iterator<Item = Axis>) -> Vec<Axis> {
        [Axis::of(batch, 0, self.spec.batch), self.groups(), channels].into_iter().chain(spatial).collect()
    }

    fn weights(&self, filters: Role, channels: Role) -> Vec<Axis> {
        let (filters, channels) = (Axis::of(filters, 0, self.filters), Axis::of(channels, 0, self.channels));
        vec![self.groups(), filters, channels, Axis::whole(self.taps)]
    }

    fn product(&self, [depth, rows, columns]: [Span; 3], tensors: [Vec<Axis>; 3]) -> Product {
        Product {
            data_type: self.spec.data_type,
            sums_taps_last: false,
            spans: [Span::of([self.spec.groups]), depth, rows, columns],
            tensors,
        }
    }
}
