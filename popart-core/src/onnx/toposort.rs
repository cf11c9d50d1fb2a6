//! Topological sort, for files that list a node before one that it reads.

/// An order in which each node follows those that it `needs`, which keeps the given one if it can. The error is a node
/// that lies on a cycle.
pub fn sort(needs: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum State {
        New,
        Open,
        Placed,
    }
    // A depth-first search with an explicit stack, since a long chain of nodes would overflow the call stack.
    let (mut states, mut order, mut path) = (vec![State::New; needs.len()], Vec::new(), Vec::new());
    for root in 0..needs.len() {
        if states[root] == State::New {
            path.push((root, needs[root].iter()));
        }
        while let Some((node, unvisited)) = path.last_mut() {
            states[*node] = State::Open;
            match unvisited.find(|&&other| states[other] != State::Placed) {
                Some(&other) if states[other] == State::Open => return Err(other),
                Some(&other) => path.push((other, needs[other].iter())),
                None => {
                    states[*node] = State::Placed;
                    order.push(*node);
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}
