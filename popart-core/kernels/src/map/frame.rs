//! The interpreter: runs a map's instructions on one block of elements after another.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::accumulator;
use super::formula::Formula;
use super::loops::{CHUNK, LoopArgs, Stream};
use super::plan::{Addressing, FRAME_BYTES, Input, Instruction, Plan, Port, Slot};
use crate::Axis;
use crate::copy::gather;

/// How many elements ahead a contiguous operand is prefetched.
const PREFETCH_ELEMENTS: usize = 768;

#[repr(align(64))]
struct RegisterFile(MaybeUninit<[u8; FRAME_BYTES]>);

/// A [`Map`](super::Map) and its operands.
pub struct Bound<'a> {
    pub(super) plan: &'a Plan,
    pub(super) inputs: SmallVec<[*const u8; Formula::MAX_FUSED_OPS]>,
    pub(super) outputs: SmallVec<[*mut u8; Formula::MAX_FUSED_OPS]>,
    pub(super) borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the pointers stand for borrowed slices, and whatever writes through them has its elements to itself.
unsafe impl Sync for Bound<'_> {}

/// One task's registers, and where each slot points.
pub struct Frame<'a> {
    bound: &'a Bound<'a>,
    registers: *mut u8,
    streams: &'a mut [Stream],
    /// The elements from the start of one segment that it computes to the start of the next, if they aren't adjacent.
    pub(super) gap: Option<usize>,
    /// For each input, if it is periodic, the number of the element that its register starts with, and how many are there.
    held: SmallVec<[[usize; 2]; Formula::MAX_FUSED_OPS]>,
}

impl Bound<'_> {
    /// Calls `task` with a frame whose uniform values are ready.
    pub(crate) fn with_frame(&self, task: impl FnOnce(&mut Frame<'_>)) {
        let mut space = RegisterFile(MaybeUninit::uninit());
        let registers = space.0.as_mut_ptr().cast::<u8>();
        let mut streams = SmallVec::<[Stream; 8 * Formula::MAX_FUSED_OPS]>::new();
        streams.extend(self.plan.slots.iter().map(|slot| match *slot {
            Slot::Constant(ref chunk) => Stream { start: chunk.as_ptr(), advance: 0 },
            Slot::Register { offset, advance } => Stream { start: registers.wrapping_add(offset), advance },
        }));
        let held = SmallVec::from_elem([0; 2], self.inputs.len());
        let mut frame = Frame { bound: self, registers, streams: &mut streams, gap: None, held };
        frame.prepare();
        task(&mut frame);
    }
}

impl Frame<'_> {
    fn prepare(&mut self) {
        let Bound { plan, inputs, .. } = self.bound;
        // SAFETY: a uniform input has an element, and the prelude reads only such inputs, constants and its own
        // results.
        unsafe {
            for (input, start) in plan.inputs.iter().zip(inputs).filter(|(input, _)| input.mode == Addressing::Uniform)
            {
                self.repeat(input.port, start.add(input.layout.offset * input.port.size));
            }
            self.execute(&plan.prelude, 1);
        }
    }

    /// The `count` elements from number `first` of a formula that writes only its root: in `buffer`, if not in an
    /// input.
    pub fn values<'b>(&'b mut self, first: usize, count: usize, buffer: &'b mut [u8]) -> &'b [u8] {
        let Bound { plan, inputs, outputs, .. } = self.bound;
        let size = plan.root_output.expect("the formula writes no root").size;
        assert!(outputs.is_empty() && first + count <= plan.length);
        if let Some(index) = plan.passthrough {
            let start = inputs[index].wrapping_add((plan.inputs[index].layout.offset + first) * size);
            // SAFETY: the input is contiguous, its extent was checked, and no output shares it.
            return unsafe { std::slice::from_raw_parts(start, count * size) };
        }
        let buffer = &mut buffer[..count * size];
        // SAFETY: only the root is written, and the buffer holds it.
        unsafe { self.run(first, count, buffer.as_mut_ptr()) };
        buffer
    }

    /// Computes `count` elements from number `first`. Panics if there aren't that many.
    ///
    /// # Safety
    /// Nothing else may use those elements of the outputs, and `root` must hold as many if the formula uses it.
    pub unsafe fn run(&mut self, mut first: usize, count: usize, mut root: *mut u8) {
        let (plan, end) = (self.bound.plan, first + count);
        assert!(end <= plan.length, "the elements are out of range");
        let root_size = plan.root_size().unwrap_or(0);
        while first < end {
            let length = block_length(plan, first, end);
            // SAFETY: these elements are among the caller's.
            unsafe { self.run_block(first, length, root) };
            (first, root) = (first + length, root.wrapping_add(length * root_size));
        }
    }

    /// Computes whole chunks in place, or less than one chunk by way of registers.
    ///
    /// # Safety
    /// As for [`Self::run`], and `count` must be what [`block_length`] gives.
    #[inline(always)]
    unsafe fn run_block(&mut self, first: usize, count: usize, root: *mut u8) {
        let Bound { plan, inputs, outputs, .. } = self.bound;
        let outputs =
            plan.outputs.iter().zip(outputs).map(|(&port, start)| (port, start.wrapping_add(first * port.size)));
        let outputs = outputs.chain(plan.root_output.map(|port| (port, root)));
        // SAFETY: every operand's extent was checked, and each register holds what the plan puts in it.
        unsafe {
            for (index, &start) in inputs.iter().enumerate() {
                self.locate(index, start, first, count);
            }
            if let Some(port) = plan.root_input {
                self.read_slice(port, root, count);
            }
            for (port, to) in outputs.clone() {
                self.point(port, if count < CHUNK { self.register(port) } else { to });
            }
            self.execute(&plan.body, count.div_ceil(CHUNK));
            if count < CHUNK {
                outputs.for_each(|(port, to)| to.copy_from_nonoverlapping(self.register(port), count * port.size));
            }
        }
    }

    /// Points an input's slot at a block of its elements.
    ///
    /// # Safety
    /// `start` must be the input's checked buffer, and the elements must be a block that [`block_length`] gives.
    #[inline(always)]
    unsafe fn locate(&mut self, input: usize, start: *const u8, first: usize, count: usize) {
        let Input { port, ref layout, mode, .. } = self.bound.plan.inputs[input];
        // SAFETY: the caller says that the elements are there.
        unsafe {
            match mode {
                Addressing::Uniform => {}
                Addressing::Contiguous => self.read_slice(port, start.add((layout.offset + first) * port.size), count),
                Addressing::Rows if layout.inner().stride == 0 => {
                    self.repeat(port, start.add(layout.offset_of(first) * port.size))
                }
                Addressing::Rows => self.read_slice(port, start.add(layout.offset_of(first) * port.size), count),
                Addressing::Periodic => self.locate_periodic(input, start, first, count),
                Addressing::Gathered => self.collect(input, start, first, count),
            }
        }
    }

    /// Copies some of an input's elements to its register.
    ///
    /// # Safety
    /// `start` must be the input's checked buffer, and its register must hold the elements.
    #[inline(always)]
    unsafe fn collect(&mut self, input: usize, start: *const u8, first: usize, count: usize) {
        let Input { port, ref layout, .. } = self.bound.plan.inputs[input];
        // SAFETY: the caller says that the elements are there, and fit.
        unsafe {
            gather(self.bound.plan.isa, port.size, start, layout, first, count, self.padded_register(port, count))
        };
        self.point(port, self.register(port));
    }

    /// # Safety
    /// As for [`Self::locate`], of an input whose mode is `Periodic`.
    #[inline(always)]
    unsafe fn locate_periodic(&mut self, input: usize, start: *const u8, first: usize, count: usize) {
        let Input { port, ref layout, .. } = self.bound.plan.inputs[input];
        // Each stretch repeats a row of its own.
        let Axis { length: row, stride } = layout.inner();
        let stretch = layout.axes[layout.axes.len() - 2].length * row;
        let within = if first < stretch { first } else { first % stretch };
        let (stretch_start, phase, [held_start, held]) = (first - within, within % row, self.held[input]);
        // SAFETY: the elements are the input's, and a row and a block fit in the register.
        unsafe {
            if stride == 1 && phase + count <= row && count >= CHUNK {
                return self.point(port, start.add(layout.offset_of(first) * port.size));
            }
            if within + count > stretch || count < CHUNK {
                self.held[input] = [0, 0];
                return self.collect(input, start, first, count);
            }
            if held_start != stretch_start || phase + count > held {
                self.held[input] = [stretch_start, (row + count).min(stretch)];
                self.collect(input, start, stretch_start, self.held[input][1]);
            }
            self.point(port, self.register(port).add(phase * port.size));
        }
    }

    /// Points a port's slot at contiguous elements, or at a padded copy if they are less than a chunk.
    ///
    /// # Safety
    /// `from` must have `count` elements of the port's size.
    #[inline(always)]
    unsafe fn read_slice(&mut self, port: Port, from: *const u8, count: usize) {
        if count >= CHUNK {
            return self.point(port, from);
        }
        // SAFETY: the caller says that the elements are there, and they are shorter than the register.
        unsafe { self.padded_register(port, count).copy_from_nonoverlapping(from, count * port.size) };
        self.point(port, self.register(port));
    }

    /// Fills a port's chunk with the element at `from`. Its slot then stays on that chunk.
    ///
    /// # Safety
    /// `from` must point at an element of the port's size.
    unsafe fn repeat(&mut self, port: Port, from: *const u8) {
        let to = self.register(port);
        // SAFETY: the caller says that the element is there, and a register holds a chunk.
        unsafe {
            crate::copy::with_size!(port.size, T => to.cast::<[T; CHUNK]>().write([from.cast::<T>().read_unaligned(); CHUNK]));
        }
        self.streams[port.slot].advance = 0;
    }

    fn point(&mut self, port: Port, start: *const u8) {
        self.streams[port.slot].start = start;
    }

    fn register(&self, port: Port) -> *mut u8 {
        self.registers.wrapping_add(port.register)
    }

    /// A register for `count` elements, zeroed if they won't fill a chunk.
    #[inline(always)]
    fn padded_register(&self, port: Port, count: usize) -> *mut u8 {
        if count < CHUNK {
            // SAFETY: every register holds a chunk.
            unsafe { self.register(port).write_bytes(0, CHUNK * port.size) };
        }
        self.register(port)
    }

    /// # Safety
    /// The slots that the instructions use must point at this many chunks.
    #[inline(always)]
    unsafe fn execute(&self, instructions: &[Instruction], chunks: usize) {
        for instruction in instructions {
            // SAFETY: the formula gave each function operands of its types.
            unsafe {
                match *instruction {
                    Instruction::Loop { inner_loop, to, from: [a, b, c] } => {
                        let from = [self.streams[a], self.streams[b], self.streams[c]];
                        inner_loop(&LoopArgs { chunks, to: self.streams[to].start.cast_mut(), from });
                    }
                    Instruction::Accumulator(ref operations) => {
                        let ahead = self.gap.unwrap_or(PREFETCH_ELEMENTS);
                        accumulator::run(self.bound.plan.isa, operations, self.streams, chunks, ahead);
                    }
                }
            }
        }
    }
}

/// The length of the block that starts at element `first`: whole chunks, or else less than one.
#[inline(always)]
fn block_length(plan: &Plan, first: usize, end: usize) -> usize {
    let rows =
        plan.inputs.iter().filter(|input| input.mode == Addressing::Rows).map(|input| input.layout.inner().length);
    let length = rows.fold(plan.block_length.min(end - first), |length, row| length.min(row - first % row));
    if length < CHUNK { length } else { length - length % CHUNK }
}
