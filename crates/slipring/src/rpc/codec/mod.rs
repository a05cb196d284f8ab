//! Typed values as bytes. A reader gets the value that was written or an error, whatever its own type is.
//!
//! Each value starts with a [`Tag`], and fields and variants go by name. A change of type is accepted only where it
//! loses nothing. The usual formats with names cannot promise that: their decoders skip unknown fields and round
//! an `f64` to an `f32`, and they write `Some(None)` as `None`.
//!
//! Each value also takes at least one byte, and no count is sent, so decoding takes time in proportion to the input.

mod allowance;
mod byte;
mod decoder;
mod encoder;
#[cfg(test)]
mod tests;

use std::any::type_name;
use std::fmt::{self, Display, Write};

use bytes::Bytes;
use decoder::Decoder;
use encoder::Encoder;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How deep a value may nest. Each struct, tuple, sequence, map, variant and `Some` is a level.
const MAX_DEPTH: u32 = 256;
/// How much stack those levels may take, which is half of a usual thread's. In an unoptimized program, one level of
/// a type with many fields takes tens of kilobytes.
const MAX_STACK_BYTES: usize = 1 << 20;
/// An error can quote the peer's value, which may be as long as its message.
const MAX_ERROR_BYTES: usize = 1024;

/// The error is a sentence for people.
pub(super) fn encode<T: Serialize>(value: &T) -> Result<Bytes, String> {
    let mut encoder = Encoder::new();
    match value.serialize(&mut encoder) {
        Ok(()) => Ok(encoder.into_bytes()),
        Err(error) => Err(format!("cannot encode a {}: {error}", type_name::<T>())),
    }
}

/// The error is a sentence for people.
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut decoder = Decoder::new(bytes);
    let value = T::deserialize(&mut decoder).and_then(|value| decoder.finish().map(|()| value));
    value.map_err(|error| format!("the peer did not send a {}: {error}", type_name::<T>()))
}

macro_rules! tags {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// The first byte of a value. A number follows its tag at its full width, in little-endian order.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        enum Tag {
            $($(#[$doc])* $name = $number,)*
        }

        impl Tag {
            #[inline]
            fn from_byte(byte: u8) -> Option<Self> {
                match byte {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

tags! {
    /// It closes a `Sequence`, a `Map` or a `Struct`.
    End = 0,
    Unit = 1,
    False = 2,
    True = 3,
    U8 = 4,
    U16 = 5,
    U32 = 6,
    U64 = 7,
    U128 = 8,
    I8 = 9,
    I16 = 10,
    I32 = 11,
    I64 = 12,
    I128 = 13,
    F32 = 14,
    F64 = 15,
    /// A length of four bytes follows, and then UTF-8.
    String = 16,
    /// A length of four bytes follows, and then the bytes. It also stands for a sequence of `u8`.
    Bytes = 17,
    None = 18,
    /// A value follows.
    Some = 19,
    /// Values follow. Tuples and arrays are sequences too.
    Sequence = 20,
    /// Keys and values follow in turn.
    Map = 21,
    /// Each `Field` follows.
    Struct = 22,
    /// A length of one byte follows, then the name, and then a value.
    Field = 23,
    /// The same follows as for a `Field`. The value of a variant with no data is `Unit`.
    Variant = 24,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Error(Box<str>);

impl Error {
    #[cold]
    fn new(message: impl Display) -> Self {
        let mut text = Truncated(String::new());
        let _ = write!(text, "{message}");
        Self(text.0.into())
    }
}

impl serde::ser::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}

/// Text that stops growing at [`MAX_ERROR_BYTES`].
struct Truncated(String);

impl Write for Truncated {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let len = text.floor_char_boundary(MAX_ERROR_BYTES - self.0.len());
        self.0.push_str(&text[..len]);
        if len == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Roughly where the top of this thread's stack is.
#[inline(always)]
fn stack_address() -> usize {
    let marker = 0_u8;
    (&raw const marker).addr()
}

/// How many levels are open, and where the stack was before the first.
#[derive(Debug, Default)]
struct Depth {
    levels: u32,
    stack_start: usize,
}

impl Depth {
    #[inline]
    fn enter(&mut self) -> Result<(), Error> {
        let address = stack_address();
        if self.levels == 0 {
            self.stack_start = address;
        } else if self.levels == MAX_DEPTH {
            return Err(Error::new(format_args!("it nests deeper than {MAX_DEPTH} levels")));
        } else if self.stack_start.abs_diff(address) > MAX_STACK_BYTES {
            return Err(Error::new("it nests too deep for the stack"));
        }
        self.levels += 1;
        Ok(())
    }

    #[inline]
    fn leave(&mut self) {
        self.levels -= 1;
    }
}
