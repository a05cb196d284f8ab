//! Writing a value.

use bytes::Bytes;
use serde::ser::{self, Serialize, Serializer};

use super::{Depth, Error, Tag, byte};

type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(super) struct Encoder {
    bytes: Vec<u8>,
    depth: Depth,
}

#[inline]
fn encode_len(len: usize) -> Result<[u8; 4]> {
    u32::try_from(len).map(u32::to_le_bytes).map_err(|_| Error::new("it is longer than 4 GiB"))
}

impl Encoder {
    #[inline]
    pub(super) fn new() -> Self {
        Self { bytes: Vec::with_capacity(128), depth: Depth::default() }
    }

    #[inline]
    pub(super) fn into_bytes(self) -> Bytes {
        self.bytes.into()
    }

    #[inline]
    fn put(&mut self, tag: Tag, rest: &[u8]) -> Result {
        self.bytes.push(tag as u8);
        self.bytes.extend_from_slice(rest);
        Ok(())
    }

    #[inline]
    fn put_slice(&mut self, tag: Tag, slice: &[u8]) -> Result {
        self.put(tag, &encode_len(slice.len())?)?;
        self.bytes.extend_from_slice(slice);
        Ok(())
    }

    #[inline]
    fn put_name(&mut self, tag: Tag, name: &str) -> Result {
        let Ok(len) = u8::try_from(name.len()) else {
            return Err(Error::new("the name of a field or variant may have up to 255 bytes"));
        };
        self.put(tag, &[len])?;
        self.bytes.extend_from_slice(name.as_bytes());
        Ok(())
    }

    #[inline]
    fn put_nested(&mut self, value: &(impl Serialize + ?Sized)) -> Result {
        self.depth.enter()?;
        value.serialize(&mut *self)?;
        self.depth.leave();
        Ok(())
    }

    #[inline]
    fn open(&mut self, tag: Tag) -> Result<&mut Self> {
        self.depth.enter()?;
        self.put(tag, &[])?;
        Ok(self)
    }

    #[inline]
    fn close(&mut self) -> Result {
        self.depth.leave();
        self.put(Tag::End, &[])
    }
}

macro_rules! serialize_numbers {
    ($($method:ident($number:ty) as $tag:ident;)*) => {$(
        #[inline]
        fn $method(self, number: $number) -> Result {
            let mut bytes = [Tag::$tag as u8; 1 + size_of::<$number>()];
            bytes[1..].copy_from_slice(&number.to_le_bytes());
            self.bytes.extend_from_slice(&bytes);
            Ok(())
        }
    )*};
}

impl Serializer for &mut Encoder {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    serialize_numbers! {
        serialize_u8(u8) as U8;
        serialize_u16(u16) as U16;
        serialize_u32(u32) as U32;
        serialize_u64(u64) as U64;
        serialize_u128(u128) as U128;
        serialize_i8(i8) as I8;
        serialize_i16(i16) as I16;
        serialize_i32(i32) as I32;
        serialize_i64(i64) as I64;
        serialize_i128(i128) as I128;
        serialize_f32(f32) as F32;
        serialize_f64(f64) as F64;
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result {
        self.put(if value { Tag::True } else { Tag::False }, &[])
    }

    #[inline]
    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result {
        self.put_slice(Tag::String, text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Result {
        self.put_slice(Tag::Bytes, bytes)
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.put(Tag::None, &[])
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.put(Tag::Some, &[])?;
        self.put_nested(value)
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        self.put(Tag::Unit, &[])
    }

    #[inline]
    fn serialize_unit_struct(self, _: &str) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        self.put_nested(value)
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.put_name(Tag::Variant, variant)?;
        self.serialize_unit()
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: &str, _: u32, variant: &str, value: &T) -> Result
    where
        T: Serialize + ?Sized,
    {
        self.put_name(Tag::Variant, variant)?;
        self.put_nested(value)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Self> {
        self.put_name(Tag::Variant, variant)?;
        self.open(Tag::Sequence)
    }

    #[inline]
    fn serialize_struct_variant(self, _: &str, _: u32, variant: &str, _: usize) -> Result<Self> {
        self.put_name(Tag::Variant, variant)?;
        self.open(Tag::Struct)
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.open(Tag::Sequence)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Self> {
        self.open(Tag::Sequence)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self> {
        self.open(Tag::Sequence)
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<Self> {
        self.open(Tag::Map)
    }

    #[inline]
    fn serialize_struct(self, _: &str, _: usize) -> Result<Self> {
        self.open(Tag::Struct)
    }

    /// A `Vec<u8>` comes this way, and is copied in one piece.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        if !byte::is_byte::<I::Item>() {
            self.open(Tag::Sequence)?;
            for item in items {
                item.serialize(&mut *self)?;
            }
            return self.close();
        }
        self.put(Tag::Bytes, &[0; 4])?;
        let start = self.bytes.len();
        self.bytes.extend(items.into_iter().map(byte::value));
        let len = encode_len(self.bytes.len() - start)?;
        self.bytes[start - len.len()..start].copy_from_slice(&len);
        Ok(())
    }
}

/// Implements one of serde's traits for the parts of a compound value. A part may have a name.
macro_rules! serialize_parts {
    ($($compound:ident { $($method:ident($($name:ident)?)),* })*) => {$(
        impl ser::$compound for &mut Encoder {
            type Ok = ();
            type Error = Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? part: &T) -> Result {
                    $(self.put_name(Tag::Field, $name)?;)?
                    part.serialize(&mut **self)
                }
            )*

            #[inline]
            fn end(self) -> Result {
                self.close()
            }
        }
    )*};
}

serialize_parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(name) }
    SerializeStructVariant { serialize_field(name) }
}
