//! What all the attention ops are made of: heads, rotary positions, masks and the softmax.

use super::prelude::*;

/// `[batch, heads, length, width]`, from that or from `[batch, length, heads * width]`.
pub fn heads(x: Tensor, count: Option<usize>) -> Result<Tensor> {
    match (&x.dims()[..], count) {
        (&[_, heads, _, _], _) if count.is_none_or(|count| count == heads) => Ok(x),
        (&[_, _, width], Some(count @ 1..)) if width % count == 0 => {
            Ok(swapped(reshape_axes(x, 2, 1, &[count, width / count]), 1, 2))
        }
        (_, Some(count)) => bail!("{} doesn't have {count} heads", x.info()),
        _ => bail!("{} needs rank 4, or rank 3 and a number of heads", x.info()),
    }
}

/// Undoes what [`heads`] did to `original`.
pub fn merged_like(x: Tensor, original: Tensor) -> Tensor {
    let x = converted(x, original.data_type());
    if original.rank() == 3 { reshape_axes(swapped(x, 1, 2), 2, 2, &[x.dim(1) * x.dim(3)]) } else { x }
}

/// Heads with the first `turned` elements of each rotated, by cosines and sines of `[batch or 1, length, turned / 2]`.
pub fn partly_rotated(x: Tensor, [cos, sin]: [Tensor; 2], turned: usize, is_interleaved: bool) -> Result<Tensor> {
    let ([_, _, pairs], [_, _, _]) = (lengths("cos_cache", cos)?, lengths("sin_cache", sin)?);
    ensure!(2 * pairs == turned && turned <= x.dim(3), "{} doesn't turn {turned} elements of {}", cos.info(), x.info());
    let [cos, sin] = [cos, sin].map(|table| widened(reshape_axes(table, 1, 0, &[1])));
    let first = rotated(sliced(x, 3, 0, turned), cos, sin, is_interleaved);
    Ok(if turned == x.dim(3) { first } else { concatenate(&[first, sliced(x, 3, turned, x.dim(3) - turned)], 3) })
}

/// The position that follows a cache of heads, unless that is 0.
pub fn after(past: Option<Tensor>) -> Option<Tensor> {
    past.map(|past| past.dim(2)).filter(|length| *length > 0).map(Tensor::from)
}

/// Which keys each query sees.
pub struct Sight {
    pub mask: Option<Tensor>,
    /// The first query's position among the keys, for all examples or for each. `None` is 0.
    pub first: Option<Tensor>,
    /// How many keys each example has, where the rest must be hidden.
    pub valid: Option<Tensor>,
    /// How far back and forward a query sees.
    pub left: Option<i64>,
    pub right: Option<i64>,
}

impl Sight {
    fn position(&self, scores: Tensor) -> Result<Tensor> {
        let first = self.first.unwrap_or(0.into()).typed(None);
        if first.rank() == 0 { Ok(first) } else { along(first, scores, 0) }
    }

    /// What is added to the scores, if anything. It hides the keys beyond `left` and `right` only if those are given.
    fn bias(&self, scores: Tensor, [left, right]: [Option<i64>; 2]) -> Result<Option<Tensor>> {
        let ([_, _, queries, keys], data_type) = (lengths("scores", scores)?, scores.data_type());
        let never = scalar(data_type, f64::NEG_INFINITY);
        let as_bias = |mask: Tensor| match mask.data_type() {
            DataType::Bool => select(mask, scalar(data_type, 0.0), never),
            _ => converted(mask, data_type),
        };
        let lengthened = |bias: Tensor| match bias.dims().last() {
            Some(&length) if length < keys => fitted(bias, bias.rank() - 1, keys, f64::NEG_INFINITY),
            _ => bias,
        };
        let mask = self.mask.map(as_bias).map(lengthened);
        let valid = self.valid.map(|valid| along(valid, scores, 0)).transpose()?;
        let key = iota(DataType::I64, keys, 0);
        let ahead = key - (iota(DataType::I64, queries, 1) + self.position(scores)?);
        let limits = [
            valid.map(|valid| less(key, valid)),
            left.map(|left| greater_equal(ahead, -left)),
            right.map(|right| less_equal(ahead, right)),
        ];
        Ok(limits.into_iter().flatten().reduce(bitwise_and).map(as_bias).into_iter().chain(mask).reduce(add))
    }
}

/// How the products of queries and keys become weights.
#[derive(Default)]
pub struct Scoring {
    pub scale: Option<f64>,
    /// If it is positive, a `tanh` keeps the scores within it.
    pub cap: f64,
    /// The type of the softmax.
    pub precision: Option<Code>,
    /// An attention sink: one more score for each head, which takes its share of the weight and has no value.
    pub sink: Option<Tensor>,
}

/// The result, and the scores at first, capped, biased and as probabilities.
pub fn attend(inputs: [Tensor; 3], sight: &Sight, scoring: Scoring) -> Result<(Tensor, [Tensor; 4])> {
    let Scoring { scale, cap, precision, sink } = scoring;
    let q = widened(inputs[0]);
    let [k, v] = [inputs[1], inputs[2]].map(|x| converted(x, q.data_type()));
    let ([batch, heads, queries, width], [_, groups, _, _]) = (lengths("Q", q)?, lengths("K", k)?);
    let are_shared = heads.checked_rem(groups) == Some(0) && v.dim(1) == groups;
    ensure!(are_shared, "{heads} heads can't share {} and {}", k.info(), v.info());
    // The queries that share a head of keys are rows of one matrix.
    let by_group = |left: Tensor, right| {
        let product = matmul(reshape_axes(left, 1, 2, &[groups, heads / groups * queries]), right);
        reshaped(product, &[batch, heads, queries, product.dim(3)])
    };
    let raw = by_group(q, swapped(k, 2, 3)) * scale.unwrap_or((width as f64).sqrt().recip());
    let capped = if cap > 0.0 { tanh(raw / cap) * cap } else { raw };
    let sink = sink.map(|sink| along(converted(sink, q.data_type()), raw, 1)).transpose()?;
    let weigh = |scores: Tensor| {
        let all = sink.map_or(scores, |sink| concatenate(&[scores, broadcasted(sink, &[batch, heads, queries, 1])], 3));
        let weights = softmax(converted(all, precision.map_or(q.data_type(), |code| code.0)));
        converted(sliced(weights, 3, 0, k.dim(2)), q.data_type())
    };
    let bias = sight.bias(raw, [sight.left, sight.right])?;
    let (biased, probabilities) = match bias {
        None => (capped, weigh(capped)),
        Some(bias) => {
            let largest = reduced(bias, Reduction::Max, bias.rank().checked_sub(1).as_slice());
            let is_blind = equal(largest, f64::NEG_INFINITY);
            (capped + bias, select(is_blind, 0, weigh(capped + select(is_blind, 0, bias))))
        }
    };
    ensure!(biased.dims() == raw.dims(), "the mask doesn't broadcast to the scores, {}", raw.info());
    // The usual case is an op that devices fuse, and that needs no mask to be causal. Stages that no output names are pruned.
    let y = if cap <= 0.0 && sink.is_none() && precision.is_none_or(|code| code.0 == q.data_type()) {
        let has_offset = sight.first.is_some() || sight.right != Some(0);
        let position = sight.position(raw)?;
        // A window that reaches right is a causal one that starts later.
        let right = sight.right.map(|right| right.min(k.dim(2) as i64 + queries as i64));
        let offset = right.filter(|_| has_offset).map(|right| position + right);
        let window = sight.left.zip(right).map(|(left, right)| left.saturating_add(right + 1) as usize);
        let attention = Attention::new().causal(right.is_some()).window(window).scale(scale);
        attention.with_offsets((q, k, v, sight.bias(raw, [sight.left.filter(|_| window.is_none()), None])?, offset))
    } else {
        by_group(probabilities, v)
    };
    Ok((y, [raw, capped, biased, probabilities]))
}
