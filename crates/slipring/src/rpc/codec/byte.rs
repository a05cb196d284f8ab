//! A sequence of `u8`, which serde presents like any other, travels as one run of bytes.
//!
//! What runs for each byte is always inlined, or unoptimized programs would crawl.

use serde::de::{DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde::ser::{Error as _, Impossible, Serialize, Serializer};

use super::Error;
use super::allowance::Allowance;

type Refusal = std::fmt::Error;

/// Whether a sequence of `T` is one of bytes. Serde's types need not be `'static`, so they have no `TypeId`.
#[inline]
pub(super) fn is_byte<T>() -> bool {
    std::any::type_name::<T>() == std::any::type_name::<&u8>()
}

/// The value of an item for which [`is_byte`] holds. It compiles to a load.
#[inline(always)]
pub(super) fn value(item: impl Serialize) -> u8 {
    let Ok(byte) = item.serialize(ByteSerializer) else { unreachable!("the item is a byte") };
    byte
}

/// Whether `V` is serde's own visitor for a `Vec<u8>`, which would only push each byte.
#[inline]
pub(super) fn is_plain_vec_visitor<V>() -> bool {
    let name = std::any::type_name::<V>();
    name.starts_with("serde_core::de::impls::") && name.ends_with("::VecVisitor<u8>")
}

/// Gives `bytes` to `visitor` one by one, and fails if it leaves any. A plain `Vec<u8>` gets them in one copy.
#[inline]
pub(super) fn visit_each<'de, V: Visitor<'de>>(
    bytes: &[u8],
    allowance: &mut Allowance,
    visitor: V,
) -> Result<V::Value, Error> {
    let is_plain_vec = is_plain_vec_visitor::<V>();
    let mut items = ByteItems(if is_plain_vec { &[] } else { bytes }, allowance);
    let mut value = visitor.visit_seq(&mut items)?;
    if is_plain_vec {
        let vec = castaway::cast!(&mut value, &mut Vec<u8>)
            .map_err(|_| Error::new("it is not a `Vec<u8>`"))?;
        vec.extend_from_slice(bytes);
    }
    match items.0.len() {
        0 => Ok(value),
        len => Err(Error::new(format_args!("{len} items are left over"))),
    }
}

/// Serde has its own of these two, but their methods are not marked to be inlined.
struct ByteItems<'a>(&'a [u8], &'a mut Allowance);
struct ByteDeserializer(u8);

impl<'de> SeqAccess<'de> for ByteItems<'_> {
    type Error = Error;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let [byte, rest @ ..] = self.0 else { return Ok(None) };
        self.0 = rest;
        if const { size_of::<S::Value>() > 1 } {
            self.1.spend::<S::Value>()?;
        }
        seed.deserialize(ByteDeserializer(*byte)).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

impl<'de> Deserializer<'de> for ByteDeserializer {
    type Error = Error;

    #[inline(always)]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u8(self.0)
    }

    #[inline(always)]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 char str string bytes byte_buf option unit
        unit_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// It takes only a `u8`.
struct ByteSerializer;

macro_rules! refuse {
    ($($method:ident$(<$value:ident>)?($($argument:ty),*) -> $output:ident;)*) => {$(
        fn $method$(<$value: Serialize + ?Sized>)?(self, $(_: $argument),*) -> Result<Self::$output, Refusal> {
            Err(Refusal::custom("it is not a byte"))
        }
    )*};
}

impl Serializer for ByteSerializer {
    type Ok = u8;
    type Error = Refusal;
    type SerializeSeq = Impossible<u8, Refusal>;
    type SerializeTuple = Impossible<u8, Refusal>;
    type SerializeTupleStruct = Impossible<u8, Refusal>;
    type SerializeTupleVariant = Impossible<u8, Refusal>;
    type SerializeMap = Impossible<u8, Refusal>;
    type SerializeStruct = Impossible<u8, Refusal>;
    type SerializeStructVariant = Impossible<u8, Refusal>;

    #[inline(always)]
    fn serialize_u8(self, byte: u8) -> Result<u8, Refusal> {
        Ok(byte)
    }

    refuse! {
        serialize_bool(bool) -> Ok;
        serialize_u16(u16) -> Ok;
        serialize_u32(u32) -> Ok;
        serialize_u64(u64) -> Ok;
        serialize_i8(i8) -> Ok;
        serialize_i16(i16) -> Ok;
        serialize_i32(i32) -> Ok;
        serialize_i64(i64) -> Ok;
        serialize_f32(f32) -> Ok;
        serialize_f64(f64) -> Ok;
        serialize_char(char) -> Ok;
        serialize_str(&str) -> Ok;
        serialize_bytes(&[u8]) -> Ok;
        serialize_none() -> Ok;
        serialize_some<T>(&T) -> Ok;
        serialize_unit() -> Ok;
        serialize_unit_struct(&'static str) -> Ok;
        serialize_unit_variant(&'static str, u32, &'static str) -> Ok;
        serialize_newtype_struct<T>(&'static str, &T) -> Ok;
        serialize_newtype_variant<T>(&'static str, u32, &'static str, &T) -> Ok;
        serialize_seq(Option<usize>) -> SerializeSeq;
        serialize_tuple(usize) -> SerializeTuple;
        serialize_tuple_struct(&'static str, usize) -> SerializeTupleStruct;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> SerializeTupleVariant;
        serialize_map(Option<usize>) -> SerializeMap;
        serialize_struct(&'static str, usize) -> SerializeStruct;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> SerializeStructVariant;
    }
}
