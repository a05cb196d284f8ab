//! Memory for running the state machines alone.

use std::cell::RefCell;
use std::rc::Rc;

use super::block::{Block, Pool};
use crate::Result;

/// A block on the heap.
#[derive(Debug, Clone)]
pub struct HeapBlock(Rc<RefCell<Vec<u8>>>);

impl HeapBlock {
    /// One that holds `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Rc::new(RefCell::new(bytes)))
    }

    /// A copy of `len` bytes at `offset`.
    pub fn to_vec(&self, offset: usize, len: usize) -> Vec<u8> {
        self.0.borrow()[offset..][..len].to_vec()
    }
}

impl Block for HeapBlock {
    fn capacity(&self) -> usize {
        self.0.borrow().len()
    }

    fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    fn is_unique(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }

    fn read_u32(&self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0.borrow()[offset + index]))
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.0.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize) {
        self.write(offset, &source.to_vec(source_offset, len));
    }
}

/// Allocates each block anew.
#[derive(Debug, Default)]
pub struct HeapPool {
    /// The size of all blocks that it has ever given.
    pub allocated_bytes: usize,
}

impl Pool<HeapBlock> for HeapPool {
    fn allocate(&mut self, len: usize) -> Result<HeapBlock> {
        self.allocated_bytes += len;
        Ok(HeapBlock::new(vec![0; len]))
    }
}
