//! The layers of transformers: embeddings, attention and rotary positions.

use super::dot_product::ScaledDotProduct;
use super::indexing::for_each_row;
use super::prelude::*;
use crate::ir::Scalar;
use crate::trace::training;

/// The rows of `table` that `ids` name. An id that names none is an error, even if it is negative.
///
/// To update only the rows that a batch uses, see [`Optimizer::sparse`](crate::training::Optimizer::sparse).
#[custom_op(signature = <T: Float, I: Integer>(table: T[rows, width], ids: I[..lead]) -> T[..lead, width])]
pub struct Embedding {
    /// A row that gets no gradient.
    padding_idx: Option<usize>,
}

impl Expand for Embedding {
    fn expand(&self, (table, ids): (Tensor, Tensor)) -> Tensor {
        let rows = take_axis(table, ids, 0, false);
        match self.padding_idx {
            Some(padding) if padding >= table.dim(0) => {
                fail(Error::new(format!("`padding_idx` is {padding}, but the table is {}", table.info())))
            }
            Some(padding) => {
                let is_padding = equal(converted(reshape_axes(ids, ids.rank(), 0, &[1]), DataType::I64), padding);
                select(is_padding, detach(rows), rows)
            }
            None => rows,
        }
    }
}

/// `softmax(query @ keyᵀ * scale + mask) @ value`, over `[…, heads, positions, depth]`.
///
/// Keys and values may have fewer heads, each of which serves a group of neighbouring query heads. `mask` broadcasts to
/// `[…, heads, queries, keys]`, and is either added or a `bool` that is true where a query sees a key. A query that sees
/// no key gives zeros.
///
/// `offset` is the first query's position among the keys, as in a cache: one integer, or one for each row of the batch.
/// Keys and values after the last query, or before the first one's `window`, take no part and cost nothing. They may all be
/// `f16` or `bf16` for queries of `f32`.
#[custom_op(
    signature = <T: Float>(query: T[..], key, value, mask: Option<_>, offset: Option<_>) -> _,
    rule = attention_shape(query, key, value, mask, offset, self.causal, self.window),
    inline,
)]
pub struct Attention {
    /// Whether each query sees only the keys up to its own position.
    #[default(false)]
    causal: bool,
    /// How many keys a causal query sees: that at its own position, and those just before it. `None` is all.
    window: Option<usize>,
    /// What the scores are multiplied by. `None` is `1 / sqrt(depth)`.
    scale: Option<f64>,
    /// The probability that a weight is dropped, in training mode.
    #[default(0.0)]
    dropout: f64,
}

const fn attention_shape(
    query: Shape,
    key: Shape,
    value: Shape,
    mask: Option<Shape>,
    offset: Option<Shape>,
    causal: Value,
    window: Value,
) -> Ruling {
    if !matches!(
        (query.data_type(), key.data_type()),
        (Some(DataType::F32) | None, Some(DataType::F16 | DataType::BF16))
    ) {
        check!(shape::same_type(query, key));
    }
    check!(shape::same_type(key, value));
    check!(expect_at_least("window", window, 1));
    if let Some(offset) = offset {
        check!(shape::expect_class("offset", offset, shape::TypeClass::Integer));
        check!(expect_one_or_rows("offset", offset, query.trim(0, 2)));
    }
    if matches!(causal.bool(), Some(false)) && (offset.is_some() || matches!(window, Value::Int(_) | Value::Named(_))) {
        refuse!(if offset.is_some() { "`offset`" } else { "`window`" }, " needs `causal = true`");
    }
    if matches!(query.rank(), Some(0 | 1)) {
        refuse!("`query` is ", query, ", but must have axes for positions and depth");
    }
    check!(agree_beside(query, key, None));
    check!(agree_beside(key, value, if let Some(rank) = key.rank() { rank.checked_sub(1) } else { None }));
    let mut back = 0;
    while back < query.count() {
        match (back, query.dim_from_end(back), key.dim_from_end(back)) {
            (2, Dim::Known(heads), Dim::Known(shared)) if !heads.is_multiple_of(shared) => {
                refuse!("the ", heads, " heads of ", query, " can't share the ", shared, " of ", key)
            }
            (0, mine, other) if mine.differs(other) => refuse!("depths differ: ", query, " and ", key),
            (3.., mine, other) if mine.differs(other) && !other.is(1) => {
                refuse!("batches differ: ", query, " and ", key)
            }
            _ => back += 1,
        }
    }
    if let Some(mask) = mask {
        if !matches!(mask.data_type(), Some(DataType::Bool)) {
            check!(shape::same_type(query, mask));
        }
        check!(expect_broadcast_to("mask", mask, query.trim(0, 1).push(key.dim_from_end(1))));
    }
    Accept(query.trim(0, 1).push(value.dim_from_end(0)))
}

impl Expand for Attention {
    fn expand(&self, (query, key, value, mask, offset): Self::Inputs) -> Tensor {
        self.with_offsets((query, key, value, mask, offset.map(|offset| for_each_row(offset, query.rank()))))
    }
}

impl Attention {
    /// Its expansion, for `i64` offsets that broadcast to `[…, heads, 1, 1]`.
    pub(crate) fn with_offsets(&self, (query, key, value, mask, offset): <Self as Op>::Inputs) -> Tensor {
        let (shape, heads) = (query.info().with_length(query.rank() - 1, value.dim(-1)), Heads::of(query, key));
        let [query, key, value] = [query, key, value].map(|x| heads.split(x));
        let inputs = (query, key, value, mask.map(|it| heads.split(it)), offset.map(|it| heads.split(it)));
        let op = ScaledDotProduct { causal: self.causal, window: self.window, scale: self.scale };
        // Dropping needs the weights themselves, and only an inline op can draw random numbers.
        let never_drops = self.dropout == 0.0
            || ((0.0..=1.0).contains(&self.dropout) && training().scalar() == Some(Scalar::Bool(false)));
        reshaped(if never_drops { op.apply(inputs) } else { op.spelt_out(inputs, self.dropout) }, shape.shape())
    }
}

/// How many heads the queries and the keys have.
#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    keys: usize,
}

impl Heads {
    fn of(query: Tensor, key: Tensor) -> Self {
        let count = |x: Tensor| if x.rank() > 2 { x.dim(-3) } else { 1 };
        Self { queries: count(query), keys: count(key) }
    }

    /// `x` with an axis for the heads within a group, so that a key's head broadcasts over its group.
    fn split(self, x: Tensor) -> Tensor {
        if self.queries == self.keys || x.rank() < 3 {
            return x;
        }
        let lengths = if x.dim(-3) == self.queries { [self.keys, self.queries / self.keys] } else { [x.dim(-3), 1] };
        reshape_axes(x, x.rank() - 3, 1, &lengths)
    }
}

/// Rotary position embedding: turns pairs along the last axis of `[…, positions, depth]` by angles that grow with position.
///
/// `positions` are integers that broadcast to the other axes, so those of `[batch, 1, positions]` give each row of a batch its
/// own. Without them, they count from 0.
#[custom_op(
    signature = <T: Float>(x: T[..], positions: Option<_>) -> _,
    rule = rotary_shape(x, positions, self.frequencies),
)]
pub struct Rotary {
    /// Pair `i` turns by `position / base ^ (2 i / depth)`.
    #[default(10000.0)]
    base: f64,
    /// In place of a `base`, the angle by which each pair turns from one position to the next: `transformers`' `inv_freq`.
    frequencies: Option<Vec<f64>>,
    /// Whether a pair is two neighbours, as in GPT-J, rather than one element of each half, as in Llama.
    #[default(false)]
    interleaved: bool,
}

const fn rotary_shape(x: Shape, positions: Option<Shape>, frequencies: Value) -> Ruling {
    if matches!(x.rank(), Some(0 | 1)) || matches!(x.dim_from_end(0), Dim::Known(depth) if depth % 2 == 1) {
        refuse!("`x` is ", x, ", but must have axes for positions and for an even depth");
    }
    if let (Some(count), Dim::Known(depth)) = (frequencies.parts(), x.dim_from_end(0))
        && count != depth / 2
    {
        refuse!("`frequencies` has length ", count, ", but ", x, " has ", depth / 2, " pairs");
    }
    if let Some(positions) = positions {
        check!(shape::expect_class("positions", positions, shape::TypeClass::Integer));
        check!(expect_broadcast_to("positions", positions, x.trim(0, 1)));
    }
    Accept(x)
}

impl Expand for Rotary {
    fn expand(&self, (x, positions): Self::Inputs) -> Tensor {
        require!(self.base > 0.0 && self.base.is_finite(), "`base` is {}, but must be positive", self.base);
        require!(
            self.frequencies.is_none() || self.base == Self::new().base,
            "it takes `base` or `frequencies`, not both"
        );
        let misfit = self.frequencies.iter().flatten().find(|frequency| !frequency.is_finite());
        require!(misfit.is_none(), "`frequencies` holds {}, but must be finite", misfit.unwrap_or(&0.0));
        in_full_precision(x, |x| {
            let pairs = x.dim(-1) / 2;
            let rates = constant_from_fn(x.info().with_shape([pairs]), |pair| match &self.frequencies {
                Some(frequencies) => frequencies[pair],
                None => self.base.powf(-(pair as f64) / pairs as f64),
            });
            let positions = positions.unwrap_or_else(|| iota(DataType::I64, x.dim(-2), 0));
            let angles = reshape_axes(converted(positions, x.data_type()), positions.rank(), 0, &[1]) * rates;
            rotated(x, cos(angles), sin(angles), self.interleaved)
        })
    }
}

/// Turns each pair along the last axis. The cosines and sines are [`widened`], have an element for each, and broadcast.
pub(crate) fn rotated(x: Tensor, cosine: Tensor, sine: Tensor, is_interleaved: bool) -> Tensor {
    let (last, pairs) = (x.rank() - 1, x.dim(-1) / 2);
    let lengths = |parts| if is_interleaved { [pairs, parts] } else { [parts, pairs] };
    let axis = last + usize::from(is_interleaved);
    let [cosine, sine] = [cosine, sine].map(|it| reshape_axes(it, it.rank() - 1, 1, &lengths(1)));
    // Each element's partner is a view, so that all of it is one map, with nothing to join.
    let (both, sign) = (reshape_axes(x, last, 1, &lengths(2)), |part| if part == 0 { -1.0 } else { 1.0 });
    let signs = constant_from_fn(sine.info().with_shape(if is_interleaved { [1, 2] } else { [2, 1] }), sign);
    let turned = widened(both) * cosine + widened(flipped(both, &[axis])) * (sine * signs);
    reshaped(converted(turned, x.data_type()), &x.dims())
}
