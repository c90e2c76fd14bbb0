//! Cycle detection in a directed graph.

/// Returns the vertices of one cycle in order, given the successors of each vertex. The search is depth-first.
pub(crate) fn find_cycle(successors: &[Vec<usize>]) -> Option<Vec<usize>> {
    let mut is_finished = vec![false; successors.len()];
    let mut is_visited = vec![false; successors.len()];
    for root in 0..successors.len() {
        let mut path = vec![(root, successors[root].iter())];
        while let Some((vertex, remaining)) = path.last_mut() {
            is_visited[*vertex] = true;
            match remaining.find(|&&next| !is_finished[next]) {
                Some(&next) if is_visited[next] => {
                    let vertices = path.iter().map(|(vertex, _)| *vertex);
                    return Some(vertices.skip_while(|&vertex| vertex != next).collect());
                }
                Some(&next) => path.push((next, successors[next].iter())),
                None => {
                    is_finished[*vertex] = true;
                    path.pop();
                }
            }
        }
    }
    None
}
