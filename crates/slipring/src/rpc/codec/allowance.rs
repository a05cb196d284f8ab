//! The memory that a decoded value may take. One byte can stand for a `None` of any size, so it needs a limit.

use super::Error;

const BASE_BYTES: usize = 64 << 20;
const BYTES_PER_INPUT_BYTE: usize = 8;

#[derive(Debug)]
pub(super) struct Allowance {
    spare_bytes: usize,
    /// The size of the place that the next value goes to, which has been counted already.
    place_bytes: usize,
}

impl Allowance {
    #[inline]
    pub(super) fn new(input_bytes: usize) -> Self {
        let spare_bytes =
            input_bytes.saturating_mul(BYTES_PER_INPUT_BYTE).saturating_add(BASE_BYTES);
        Self { spare_bytes, place_bytes: 0 }
    }

    /// Counts a `T` that takes memory of its own.
    #[inline]
    pub(super) fn spend<T>(&mut self) -> Result<(), Error> {
        let spare = self.spare_bytes.checked_sub(size_of::<T>());
        self.spare_bytes = spare.ok_or_else(|| {
            Error::new("it would take far more memory than it has bytes; send it in parts")
        })?;
        Ok(())
    }

    /// Notes that the next value goes to a field or an item of type `T`.
    #[inline]
    pub(super) fn note_place<T>(&mut self) {
        self.place_bytes = size_of::<T>();
    }

    /// Notes that a `T` is being read. Serde does not tell us of a `Box` or an `Arc`, but a value that is larger than
    /// its place must be behind one.
    #[inline]
    pub(super) fn note_value<T>(&mut self) -> Result<(), Error> {
        let place_bytes = std::mem::replace(&mut self.place_bytes, size_of::<T>());
        if size_of::<T>() > place_bytes { self.spend::<T>() } else { Ok(()) }
    }
}
