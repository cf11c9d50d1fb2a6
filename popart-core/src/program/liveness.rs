//! Liveness analysis: when each buffer holds a value that is still needed.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{BufferId, Program, Step, Storage, TaskId};

/// A moment in a program that is written out in order, with each loop's body once and each call in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The program starts.
    Start,
    /// A task runs.
    Run(TaskId),
    /// A loop of this many rounds begins.
    Repeat(usize),
    /// A loop on this condition begins.
    While(BufferId),
    /// The first branch on this condition begins.
    If(BufferId),
    /// The second branch begins.
    Else,
    /// The loop, the branches or the program that began at this point ends.
    End(usize),
}

/// A program's points, in order.
pub fn timeline(program: &Program) -> Vec<Point> {
    fn block(program: &Program, opening: Point, bodies: &[&[Step]], points: &mut Vec<Point>) {
        let start = points.len();
        for (marker, body) in [opening, Point::Else].into_iter().zip(bodies) {
            points.push(marker);
            steps(program, body, points);
        }
        points.push(Point::End(start));
    }

    fn steps(program: &Program, body: &[Step], points: &mut Vec<Point>) {
        for step in body {
            match step {
                Step::Run(task) => points.push(Point::Run(*task)),
                Step::Repeat(count, body) => block(program, Point::Repeat(*count), &[body], points),
                Step::While(condition, body) => block(program, Point::While(*condition), &[body], points),
                Step::If(condition, then, otherwise) => {
                    block(program, Point::If(*condition), &[then, otherwise], points)
                }
                Step::Call(function, _) => steps(program, &program.functions[*function], points),
            }
        }
    }

    let mut points = Vec::with_capacity(program.tasks.len() + 2);
    block(program, Point::Start, &[&program.steps], &mut points);
    points
}

/// The points from the one that writes a value to the last that needs it, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first point.
    pub start: usize,
    /// The last point.
    pub end: usize,
}

/// Each buffer's spans, latest first.
pub fn spans(program: &Program, points: &[Point]) -> Vec<Vec<Span>> {
    // The first walk finds what each loop's next round reads, and the second keeps that alive to the loop's end.
    let first = Walk::over(program, points, FxHashMap::default());
    if first.read_by_loop.is_empty() { first.spans } else { Walk::over(program, points, first.read_by_loop).spans }
}

/// A walk from the last point to the first.
struct Walk {
    spans: Vec<Vec<Span>>,
    /// For each buffer that is alive here, where its span ends.
    needed_until: Vec<Option<usize>>,
    /// The reads and the finished spans so far, of which each open block remembers its share.
    reads: Vec<BufferId>,
    written: Vec<(BufferId, usize)>,
    blocks: Vec<OpenBlock>,
    /// For each loop, by its first point, the buffers whose value from before a round that round reads.
    read_by_loop: FxHashMap<usize, Vec<BufferId>>,
}

/// A loop or a branch that the walk is inside.
#[derive(Default)]
struct OpenBlock {
    end: usize,
    reads: usize,
    written: usize,
    /// What the second branch overwrites without reading.
    replaced_by_else: FxHashSet<BufferId>,
    /// What the second branch is the last to read. The first needn't keep that.
    used_up_by_else: Vec<BufferId>,
}

impl Walk {
    fn over(program: &Program, points: &[Point], read_by_loop: FxHashMap<usize, Vec<BufferId>>) -> Self {
        let count = program.buffers.len();
        let (spans, needed_until) = (vec![Vec::new(); count], vec![None; count]);
        let mut walk = Self { spans, needed_until, reads: vec![], written: vec![], blocks: vec![], read_by_loop };
        for (id, buffer) in program.buffers() {
            if !matches!(buffer.storage, Storage::Temporary) {
                walk.need(id, points.len() - 1);
            }
        }
        for (at, point) in points.iter().enumerate().rev() {
            walk.visit(program, points, at, *point);
        }
        walk.close_the_rest(program, points);
        walk
    }

    fn visit(&mut self, program: &Program, points: &[Point], at: usize, point: Point) {
        match point {
            Point::Start => {}
            Point::Run(task) => {
                let task = &program[task];
                task.writes.iter().filter(|id| !task.reads.contains(id)).for_each(|&id| self.write(id, at));
                task.reads.iter().for_each(|&id| self.need(id, at));
            }
            Point::End(start) => {
                let (reads, written) = (self.reads.len(), self.written.len());
                self.blocks.push(OpenBlock { end: at, reads, written, ..OpenBlock::default() });
                self.read_by_loop.remove(&start).into_iter().flatten().for_each(|id| self.need(id, at));
                if let Point::While(condition) = points[start] {
                    self.need(condition, at);
                }
            }
            Point::Repeat(count) => self.leave_loop(at, count == 0),
            Point::While(condition) => {
                self.leave_loop(at, true);
                self.need(condition, at);
            }
            Point::Else => {
                let block = self.blocks.pop().expect("a block is open");
                let used_up_by_else = self.close_used_up(&block, at);
                let replaced_by_else = self.replaced(&block).into_iter().collect::<FxHashSet<_>>();
                replaced_by_else.iter().for_each(|&id| self.need(id, at));
                let written = self.written.len();
                self.blocks.push(OpenBlock { end: at, written, replaced_by_else, used_up_by_else, ..block });
            }
            Point::If(condition) => {
                let block = self.blocks.pop().expect("a block is open");
                let kept_by_else = self.replaced(&block).into_iter().filter(|id| !block.replaced_by_else.contains(id));
                let needed = kept_by_else.chain(block.used_up_by_else.iter().copied()).chain([condition]);
                needed.for_each(|id| self.need(id, at));
            }
        }
    }

    fn leave_loop(&mut self, at: usize, may_not_run: bool) {
        let block = self.blocks.pop().expect("a block is open");
        let read: FxHashSet<_> = self.reads[block.reads..].iter().copied().collect();
        self.read_by_loop.insert(at, read.into_iter().filter(|id| self.needed_until[id.0].is_some()).collect());
        if may_not_run {
            self.replaced(&block).into_iter().for_each(|id| self.need(id, at));
        }
    }

    /// Begins here the spans of the values that a block is the last to read, and gives their buffers.
    fn close_used_up(&mut self, block: &OpenBlock, at: usize) -> Vec<BufferId> {
        let mut used_up = Vec::new();
        for &id in &self.reads[block.reads..] {
            if let Some(end) = self.needed_until[id.0].take_if(|end| *end < block.end) {
                self.spans[id.0].push(Span { start: at, end });
                used_up.push(id);
            }
        }
        used_up
    }

    /// The buffers that are needed after a block, and that it overwrites without reading.
    fn replaced(&self, block: &OpenBlock) -> Vec<BufferId> {
        let outlives = |(id, end): &&(BufferId, usize)| *end >= block.end && self.needed_until[id.0].is_none();
        self.written[block.written..].iter().filter(outlives).map(|&(id, _)| id).collect()
    }

    fn need(&mut self, id: BufferId, at: usize) {
        self.needed_until[id.0].get_or_insert(at);
        self.reads.push(id);
    }

    fn write(&mut self, id: BufferId, at: usize) {
        let end = self.needed_until[id.0].take().unwrap_or(at);
        self.spans[id.0].push(Span { start: at, end });
        self.written.push((id, end));
    }

    /// Ends the spans that no write began. A temporary that is filled in parts lives from the statement of its first.
    fn close_the_rest(&mut self, program: &Program, points: &[Point]) {
        let mut first_statement = vec![None; program.buffers.len()];
        let (mut depth, mut statement) = (0, 0);
        for (at, point) in points.iter().enumerate() {
            statement = if depth <= 1 { at } else { statement };
            match point {
                Point::Run(task) => {
                    let task = &program[*task];
                    let operands = task.reads.iter().chain(&task.writes);
                    operands.for_each(|id| _ = first_statement[id.0].get_or_insert(statement));
                }
                Point::End(_) => depth -= 1,
                Point::Else => {}
                _ => depth += 1,
            }
        }
        for (id, buffer) in program.buffers() {
            if let Some(end) = self.needed_until[id.0] {
                let first = first_statement[id.0].filter(|_| matches!(buffer.storage, Storage::Temporary));
                self.spans[id.0].push(Span { start: first.unwrap_or(0).min(end), end });
            }
        }
    }
}
