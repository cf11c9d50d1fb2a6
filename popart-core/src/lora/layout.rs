//! The names and shapes of an adapter's variables.

/// How a matrix is used. Its adapter's names tell this, since the shapes of a square one's wouldn't.
///
/// In every layout, `A` is `[rank, inputs]` and `B` is `[outputs, rank]`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    /// `[outputs, inputs]`, as PyTorch's `Linear` has it. Adding `B @ A` merges it.
    Linear,
    /// `[inputs, outputs]`, as in `x @ w`.
    Transposed,
    /// `[inputs, outputs]`, whose rows are looked up.
    Table,
}

/// What the names of all adapters' variables have in them.
pub(super) const MARK: &str = ".lora_";

impl Layout {
    pub const ALL: [Self; 3] = [Self::Linear, Self::Transposed, Self::Table];

    /// The weight's axis of inputs.
    pub fn input_axis(self) -> usize {
        usize::from(self == Self::Linear)
    }

    /// The names of `A`, `B` and `alpha`.
    pub fn names(self, weight: &str) -> [String; 3] {
        let (layer, ending) = weight.strip_suffix(".weight").map_or((weight, ""), |layer| (layer, ".weight"));
        let factor = |letter| match self {
            Self::Linear => format!("{layer}{MARK}{letter}{ending}"),
            Self::Transposed => format!("{layer}.T{MARK}{letter}{ending}"),
            Self::Table => format!("{layer}{MARK}embedding_{letter}"),
        };
        [factor('A'), factor('B'), format!("{layer}{MARK}alpha")]
    }

    /// Their shapes, for a weight of this shape.
    pub fn shapes(self, weight: &[usize], rank: usize) -> [Vec<usize>; 3] {
        [vec![rank, weight[self.input_axis()]], vec![weight[1 - self.input_axis()], rank], Vec::new()]
    }
}
