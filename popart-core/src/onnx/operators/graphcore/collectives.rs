//! Ops through which replicas, or the IPUs of one, work together.

use crate::onnx::operators::prelude::*;
use crate::ops::collectives::exchanges::{all_reduced, gathered_from, in_parts, reduced_parts};
use crate::program::Groups;
use crate::trace::replicas;

type Grouping = Option<[usize; 3]>;
type CommGroup = Option<[usize; 2]>;

operators! {
    ReplicatedAllReduce 1 (x) [__collectiveOperator: usize = 0, __collectiveReplicaGrouping: Grouping, __collectiveCommGroup: CommGroup] => {
        all_reduce(x, __collectiveOperator, groups(__collectiveReplicaGrouping, __collectiveCommGroup)?)?
    };
    ReplicatedAllReduceInplace 1 (x) [__collectiveOperator: usize = 0, __collectiveReplicaGrouping: Grouping, __collectiveCommGroup: CommGroup] => {
        all_reduce(x, __collectiveOperator, groups(__collectiveReplicaGrouping, __collectiveCommGroup)?)?
    };
    ReplicatedReduceScatter 1 (x) [__collectiveOperator: usize = 0, __collectiveReplicaGrouping: Grouping, __collectiveCommGroup: CommGroup] => {
        let groups = groups(__collectiveReplicaGrouping, __collectiveCommGroup)?;
        let parts = in_parts(x, groups.size);
        match __collectiveOperator {
            LOCAL => Take::new().axis(0).apply((parts, replica_index() / groups.stride % groups.size)),
            operator => combined(parts, operator, groups.size, |parts, reduction| reduced_parts(parts, reduction, groups))?,
        }
    };
    ReplicatedAllGather 1 (x) [__collectiveReplicaGrouping: Grouping, __collectiveCommGroup: CommGroup] => {
        let all = gathered_from(x, groups(__collectiveReplicaGrouping, __collectiveCommGroup)?);
        reshaped(all, &[all.info().elements()])
    };
    AllReduce 1 (inputs: Vec<Tensor>) [__collectiveOperator: usize = 0, ipus: Vec<usize>] => {
        ensure!(ipus.len() == inputs.len(), "it has {} inputs for {} IPUs", inputs.len(), ipus.len());
        let reduce = |all, reduction| squeezed(reduced(all, reduction, &[0]), &[0]);
        match __collectiveOperator {
            LOCAL => inputs,
            operator => vec![combined(stack(inputs), operator, ipus.len(), reduce)?; ipus.len()],
        }
    };
}

/// The operator that leaves each member its own value.
const LOCAL: usize = 8;

fn all_reduce(x: Tensor, operator: usize, groups: Groups) -> Result<Tensor> {
    if operator == LOCAL { Ok(x) } else { combined(x, operator, groups.size, |x, it| all_reduced(x, it, groups)) }
}

/// What PopART's operator of this number makes of the members' `x`, given a way to reduce over them.
fn combined(
    x: Tensor,
    operator: usize,
    members: usize,
    reduce: impl Fn(Tensor, Reduction) -> Tensor,
) -> Result<Tensor> {
    let logical =
        |reduction| converted(reduce(converted(converted(x, DataType::Bool), DataType::U8), reduction), x.data_type());
    Ok(match operator {
        0 => reduce(x, Reduction::Sum),
        1 => in_floats(x, |x| reduce(x, Reduction::Sum) / members),
        2 => reduce(x, Reduction::Product),
        3 => reduce(x, Reduction::Min),
        4 => reduce(x, Reduction::Max),
        5 => logical(Reduction::Min),
        6 => logical(Reduction::Max),
        7 => reduce(x * x, Reduction::Sum),
        _ => bail!("there is no collective operator {operator}"),
    })
}

/// The groups that either attribute describes: `[replicas, stride, size]`, or the older `[kind, size]`.
fn groups(grouping: Grouping, older: CommGroup) -> Result<Groups> {
    let Some(replicas) = replicas() else { bail!("only a session knows how many replicas there are") };
    let groups = match (grouping, older) {
        (Some(_), Some(_)) => bail!("it has two attributes for its groups"),
        (Some([count, ..]), _) if count != replicas => {
            bail!("it is for {count} replicas, but the session has {replicas}")
        }
        (Some([_, stride, size]), _) => Groups { size, stride },
        (_, None | Some([0, _])) => Groups::whole(replicas),
        (_, Some([1, size])) => Groups { size, stride: 1 },
        (_, Some([2, size])) => Groups { size, stride: (replicas / size.max(1)).max(1) },
        (_, Some([3, _])) => Groups::whole(1),
        (_, Some([kind, _])) => bail!("there is no kind of group {kind}"),
    };
    groups.check(replicas).map(|()| groups)
}
