//! Matrix products and convolutions in the one form that the planner takes: a grouped GEMM, whose axes may have halos.

use popart_kernels::DataType;
use popart_kernels::conv::ConvSpec;

use crate::devices::ipu::costs::is_quarter;
use crate::devices::ipu::partition::Stencil;
use crate::tiles::machine::grid::{AxisSplit, Splits};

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

/// The axes that have one role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoleAxes {
    /// Those that may be split.
    pub axes: Vec<usize>,
    /// The elements of further axes that are never split.
    pub inner: usize,
    /// Each element comes up once for each of a window's taps.
    pub taps: usize,
}

impl Default for RoleAxes {
    fn default() -> Self {
        Self { axes: Vec::new(), inner: 1, taps: 1 }
    }
}

/// An axis of an operand or of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct TensorAxis {
    length: usize,
    /// The role and the axis of it that this one is split with.
    follows: Option<(Role, usize)>,
    /// What each element of that axis needs of this one.
    stencil: Stencil,
}

/// The three products of a convolution layer, as PopLibs' `pass` option names them.
#[derive(Clone, Copy, PartialEq)]
pub enum ConvPass {
    /// The input by the weights.
    Forward,
    /// The output by the weights: a transposed convolution.
    Backward,
    /// The input by the output: the gradient of the weights.
    WeightUpdate,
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

/// A window's innermost axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub taps: usize,
    /// The operand's elements that pass for each of the result's.
    pub stride: usize,
    /// The result's elements for each of the product's rows.
    pub results: usize,
    /// The positions in a row.
    pub positions: usize,
}

/// A sum of products of two operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The type of both operands.
    pub data_type: DataType,
    /// Whether a sum runs over a window's taps only once the rest of the depth is done.
    pub sums_taps_last: bool,
    /// Whether each operand is read against the order in which a forward pass would want it.
    pub transposed: [bool; 2],
    /// How a convolution's window moves along a row.
    pub sweep: Option<Sweep>,
    /// By [`Role`].
    spans: [RoleAxes; 4],
    /// By [`Side`], in the order of their buffers' axes.
    tensors: [Vec<TensorAxis>; 3],
}

impl Product {
    fn new(data_type: DataType, transposed: [bool; 2]) -> Self {
        Self {
            data_type,
            sums_taps_last: false,
            transposed,
            sweep: None,
            spans: Default::default(),
            tensors: Default::default(),
        }
    }

    /// A batched matrix product of buffers of these shapes, whose last two axes are swapped where `transposed`.
    pub fn matmul(data_type: DataType, shapes: [&[usize]; 2], transposed: [bool; 2]) -> Self {
        let mut product = Self::new(data_type, transposed);
        let rank = shapes[0].len().max(shapes[1].len());
        let length = |side: usize, axis: usize| {
            // Shapes are aligned at their last axes, as in broadcasting.
            let axis = if transposed[side] && axis + 2 >= rank { 2 * rank - 3 - axis } else { axis };
            (axis + shapes[side].len()).checked_sub(rank).map_or(1, |axis| shapes[side][axis])
        };
        // A batch axis that only one operand has is just more rows or columns.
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
        let axis = self.add_axis(role, length);
        for side in Side::ALL.into_iter().filter(|side| side.lacks() != role) {
            self.tensors[side as usize].push(axis);
        }
    }

    /// Adds an innermost axis to a role, and returns a tensor's axis that follows it one to one.
    fn add_axis(&mut self, role: Role, length: usize) -> TensorAxis {
        let axes = &mut self.spans[role as usize].axes;
        axes.push(length);
        TensorAxis { length, follows: Some((role, axes.len() - 1)), stencil: Stencil::shifted(0) }
    }

    /// One pass of a convolution. The passes have the same three tensors, and differ in the roles of their axes.
    pub fn conv(spec: &ConvSpec, pass: ConvPass) -> Self {
        use Role::{Column, Depth, Group, Row};
        let ([batch_role, channel_role, filter_role, tap_role], transposed) = match pass {
            ConvPass::Forward => ([Row, Depth, Column, Depth], [false, false]),
            ConvPass::Backward => ([Row, Column, Depth, Depth], [false, true]),
            ConvPass::WeightUpdate => ([Depth, Row, Column, Row], [true, true]),
        };
        let mut product = Self::new(spec.data_type, transposed);
        let (groups, batch) = (product.add_axis(Group, spec.groups), product.add_axis(batch_role, spec.batch));
        let channels = product.add_axis(channel_role, spec.channels / spec.groups);
        let filters = product.add_axis(filter_role, spec.filters / spec.groups);
        let taps = spec.window.iter().map(|axis| axis.size).product();
        product.spans[tap_role as usize].taps = taps;

        let whole = |length| TensorAxis { length, follows: None, stencil: Stencil::shifted(0) };
        let weights = vec![groups, filters, channels, whole(taps)];
        let (mut input, mut output) = (vec![batch, groups, channels], vec![batch, groups, filters]);
        for (index, (window, &length)) in spec.window.iter().zip(&spec.spatial).enumerate() {
            let positions = window.positions(length);
            // A row of the backward pass is one stride of the input, so that no two tiles write the same element.
            let (units, stencils) = match pass {
                ConvPass::Backward => {
                    (length.div_ceil(window.stride), [Stencil::stride(window), Stencil::over(window)])
                }
                _ => (positions, [Stencil::under(window), Stencil::shifted(0)]),
            };
            // The weight update sums over positions, and only their first axis is split.
            let is_split = pass != ConvPass::WeightUpdate || index == 0;
            let axis = if is_split { product.add_axis(batch_role, units) } else { whole(units) };
            product.spans[batch_role as usize].inner *= if is_split { 1 } else { units };
            let (stride, results) = if pass == ConvPass::Backward { (1, window.stride) } else { (window.stride, 1) };
            product.sweep = Some(Sweep { taps: window.size, stride, results, positions });
            input.push(TensorAxis { length, stencil: stencils[0], ..axis });
            output.push(TensorAxis { length: positions, stencil: stencils[1], ..axis });
        }
        let tensors = match pass {
            ConvPass::Forward => [input, weights, output],
            ConvPass::Backward => [output, weights, input],
            ConvPass::WeightUpdate => [input, output, weights],
        };
        Self { sums_taps_last: pass == ConvPass::Backward, tensors, ..product }
    }

    /// The operands' type, but that 8-bit floats give `f16`.
    pub fn result_type(&self) -> DataType {
        if is_quarter(self.data_type) { DataType::F16 } else { self.data_type }
    }

    pub fn span(&self, role: Role) -> &RoleAxes {
        &self.spans[role as usize]
    }

    /// The elements of a role, not counting taps.
    pub fn size(&self, role: Role) -> usize {
        self.span(role).axes.iter().product::<usize>() * self.span(role).inner
    }

    /// Whether this is the gradient of a depthwise convolution's `f16` weights.
    pub fn is_depthwise_update(&self) -> bool {
        let has_one_channel = self.size(Role::Row) == 1 && self.size(Role::Column) == 1;
        self.data_type == DataType::F16 && self.span(Role::Row).taps > 1 && has_one_channel
    }

    /// The shape in which the product sees a tensor.
    pub fn shape(&self, side: Side) -> Vec<usize> {
        self.tensors[side as usize].iter().map(|axis| axis.length).collect()
    }

    /// What the axes of one role, split like this, contribute to the size of a tensor's largest block. Axes that are
    /// never split count as the groups'.
    pub fn share(&self, side: Side, role: Role, splits: &[AxisSplit]) -> usize {
        let sizes = self.tensors[side as usize].iter().map(|axis| match axis.follows {
            Some((followed, index)) if followed == role => axis.stencil.split(splits[index], axis.length).largest(),
            None if role == Role::Group => axis.length,
            _ => 1,
        });
        sizes.product()
    }

    /// Each tile's block of a tensor, when each role's axes are split like this.
    pub fn blocks(&self, side: Side, splits: &[Splits; 4]) -> Splits {
        let own = self.tensors[side as usize].iter().map(|axis| match axis.follows {
            Some((role, index)) => axis.stencil.split(splits[role as usize][index], axis.length),
            None => AxisSplit::whole(axis.length),
        });
        own.chain(splits[side.lacks() as usize].iter().filter(|split| split.parts > 1).map(|split| split.shared()))
            .collect()
    }
}
