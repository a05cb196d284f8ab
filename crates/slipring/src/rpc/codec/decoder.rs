//! Reading a value, as long as the reader's type can hold all of it.

use std::fmt::Display;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::allowance::Allowance;
use super::{Depth, Error, Tag, byte};

type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(super) struct Decoder<'de> {
    rest: &'de [u8],
    depth: Depth,
    allowance: Allowance,
}

#[cold]
fn unexpected(found: Tag, expected: impl Display) -> Error {
    Error::new(format_args!("found {found:?}, expected {expected}"))
}

#[cold]
fn cut_short() -> Error {
    Error::new("it is cut short")
}

#[inline]
fn utf8(bytes: &[u8]) -> Result<&str> {
    std::str::from_utf8(bytes).map_err(Error::new)
}

#[inline]
fn convert<T: TryFrom<N>, N: Display + Copy>(number: N) -> Result<T> {
    let name = std::any::type_name::<T>();
    T::try_from(number).map_err(|_| Error::new(format_args!("{number} does not fit in {name}")))
}

impl<'de> Decoder<'de> {
    #[inline]
    pub(super) fn new(bytes: &'de [u8]) -> Self {
        Self { rest: bytes, depth: Depth::default(), allowance: Allowance::new(bytes.len()) }
    }

    #[inline]
    pub(super) fn finish(self) -> Result {
        match self.rest.len() {
            0 => Ok(()),
            len => Err(Error::new(format_args!("{len} bytes are left over"))),
        }
    }

    #[inline]
    fn take<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(cut_short)?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[inline]
    fn take_tag(&mut self) -> Result<Tag> {
        let [byte] = self.take()?;
        Tag::from_byte(byte).ok_or_else(|| Error::new(format_args!("no value starts with {byte}")))
    }

    #[inline]
    fn is_at(&self, tag: Tag) -> bool {
        self.rest.first() == Some(&(tag as u8))
    }

    #[inline]
    fn expect(&mut self, tag: Tag) -> Result {
        if !self.is_at(tag) {
            return Err(unexpected(self.take_tag()?, format_args!("{tag:?}")));
        }
        self.rest = &self.rest[1..];
        Ok(())
    }

    #[inline]
    fn take_slice(&mut self, tag: Tag) -> Result<&'de [u8]> {
        self.expect(tag)?;
        let len = u32::from_le_bytes(self.take()?);
        self.rest.split_off(..len as usize).ok_or_else(cut_short)
    }

    #[inline]
    fn take_name(&mut self, tag: Tag) -> Result<&'de [u8]> {
        self.expect(tag)?;
        let [len] = self.take()?;
        self.rest.split_off(..usize::from(len)).ok_or_else(cut_short)
    }

    /// An integer of any type, if its value fits in a `T`.
    fn take_other_integer<T: TryFrom<u128> + TryFrom<i128>>(&mut self) -> Result<T> {
        let signed: i128 = match self.take_tag()? {
            Tag::U128 => return convert(u128::from_le_bytes(self.take()?)),
            Tag::U8 => u8::from_le_bytes(self.take()?).into(),
            Tag::U16 => u16::from_le_bytes(self.take()?).into(),
            Tag::U32 => u32::from_le_bytes(self.take()?).into(),
            Tag::U64 => u64::from_le_bytes(self.take()?).into(),
            Tag::I8 => i8::from_le_bytes(self.take()?).into(),
            Tag::I16 => i16::from_le_bytes(self.take()?).into(),
            Tag::I32 => i32::from_le_bytes(self.take()?).into(),
            Tag::I64 => i64::from_le_bytes(self.take()?).into(),
            Tag::I128 => i128::from_le_bytes(self.take()?),
            other => return Err(unexpected(other, "an integer")),
        };
        convert(signed)
    }

    /// Has `read` read one level further down.
    #[inline]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth.enter()?;
        let value = read(self);
        self.depth.leave();
        value
    }

    /// Has `read` read what lies between `tag` and its end, and fails if it leaves any of that.
    #[inline]
    fn compound<T>(&mut self, tag: Tag, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect(tag)?;
        let value = self.nested(read)?;
        self.expect(Tag::End)?;
        Ok(value)
    }

    #[inline]
    fn sequence<V: Visitor<'de>>(&mut self, is_collection: bool, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        if self.is_at(Tag::Bytes) {
            return byte::visit_each(self.take_slice(Tag::Bytes)?, &mut self.allowance, visitor);
        }
        self.compound(Tag::Sequence, |decoder| visitor.visit_seq(Items { decoder, is_collection }))
    }
}

macro_rules! deserialize_integers {
    ($($method:ident($integer:ty) as $tag:ident => $visit:ident;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(if self.is_at(Tag::$tag) {
                self.rest = &self.rest[1..];
                <$integer>::from_le_bytes(self.take()?)
            } else {
                self.take_other_integer()?
            })
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Error;

    deserialize_integers! {
        deserialize_u8(u8) as U8 => visit_u8;
        deserialize_u16(u16) as U16 => visit_u16;
        deserialize_u32(u32) as U32 => visit_u32;
        deserialize_u64(u64) as U64 => visit_u64;
        deserialize_u128(u128) as U128 => visit_u128;
        deserialize_i8(i8) as I8 => visit_i8;
        deserialize_i16(i16) as I16 => visit_i16;
        deserialize_i32(i32) as I32 => visit_i32;
        deserialize_i64(i64) as I64 => visit_i64;
        deserialize_i128(i128) as I128 => visit_i128;
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    /// Serde would read such a value into a buffer, and from there drop fields and round numbers unseen by us.
    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(Error::new(
            "a type that needs `deserialize_any`, as with serde's `flatten`, `untagged` and `tag`, \
             cannot be checked; send it in a string or as bytes",
        ))
    }

    /// This is how serde skips a field that the reader does not have. Only `None` can go without loss.
    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.take_tag()? {
            Tag::None => visitor.visit_none(),
            _ => Err(Error::new("this end has no place for its value")),
        }
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.take_tag()? {
            Tag::False => visitor.visit_bool(false),
            Tag::True => visitor.visit_bool(true),
            other => Err(unexpected(other, "a bool")),
        }
    }

    #[inline]
    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.take_tag()? {
            Tag::F32 => visitor.visit_f32(f32::from_le_bytes(self.take()?)),
            Tag::F64 => {
                let wide = f64::from_le_bytes(self.take()?);
                if f64::from(wide as f32).to_bits() != wide.to_bits() {
                    return Err(Error::new(format_args!("{wide:?} does not fit in f32")));
                }
                visitor.visit_f32(wide as f32)
            }
            other => Err(unexpected(other, "a float")),
        }
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.take_tag()? {
            Tag::F32 => visitor.visit_f64(f32::from_le_bytes(self.take()?).into()),
            Tag::F64 => visitor.visit_f64(f64::from_le_bytes(self.take()?)),
            other => Err(unexpected(other, "a float")),
        }
    }

    #[inline]
    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_char(utf8(self.take_slice(Tag::String)?)?.parse().map_err(Error::new)?)
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_str(utf8(self.take_slice(Tag::String)?)?)
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    /// Fields and variants do not come this way. The keys of a struct with `flatten` do.
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.take_slice(Tag::Bytes)?)
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        match self.take_tag()? {
            Tag::None => visitor.visit_none(),
            Tag::Some => self.nested(|decoder| visitor.visit_some(decoder)),
            other => Err(unexpected(other, "an Option")),
        }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        self.expect(Tag::Unit)?;
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        self.nested(|decoder| visitor.visit_newtype_struct(decoder))
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.sequence(true, visitor)
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.sequence(false, visitor)
    }

    #[inline]
    fn deserialize_tuple_struct<V>(self, _: &str, _: usize, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        self.sequence(false, visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        self.compound(Tag::Map, |decoder| visitor.visit_map(Items { decoder, is_collection: true }))
    }

    #[inline]
    fn deserialize_struct<V>(self, _: &str, known: Names, visitor: V) -> Result<V::Value>
    where
        V: Visitor<'de>,
    {
        self.allowance.note_value::<V::Value>()?;
        self.compound(Tag::Struct, |decoder| {
            let mut fields = Fields { decoder, known, known_count: 0, name: "", unknown: None };
            let value = visitor.visit_map(&mut fields)?;
            fields.finish().map(|()| value)
        })
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: Names, visitor: V) -> Result<V::Value> {
        self.allowance.note_value::<V::Value>()?;
        visitor.visit_enum(self)
    }
}

type Names = &'static [&'static str];

/// The parts of a sequence or a map.
struct Items<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    /// Each item takes memory of its own, unlike those of a tuple.
    is_collection: bool,
}

impl<'de> Items<'_, 'de> {
    #[inline]
    fn read<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        if self.is_collection {
            self.decoder.allowance.spend::<S::Value>()?;
        }
        self.decoder.allowance.note_place::<S::Value>();
        seed.deserialize(&mut *self.decoder)
    }
}

impl<'de> SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.decoder.is_at(Tag::End) { Ok(None) } else { self.read(seed).map(Some) }
    }
}

impl<'de> MapAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next_element_seed(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.read(seed)
    }
}

/// The parts of a struct.
struct Fields<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    /// The reader's fields, and how many of them have come.
    known: Names,
    known_count: usize,
    /// The field that is being read.
    name: &'de str,
    /// A field that has come, and that the reader does not have.
    unknown: Option<&'de str>,
}

impl Fields<'_, '_> {
    /// Fails if a field may have been renamed, since its `None` would then turn into the reader's default.
    #[inline]
    fn finish(self) -> Result {
        match self.unknown {
            Some(name) if self.known_count < self.known.len() => Err(Error::new(format_args!(
                "this end has no field `{name}`, and one that it has is missing"
            ))),
            _ => Ok(()),
        }
    }
}

impl<'de> MapAccess<'de> for Fields<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.decoder.is_at(Tag::End) {
            return Ok(None);
        }
        let name = self.decoder.take_name(Tag::Field)?;
        // Between equal types it is the next in order.
        let mut candidates = self.known.get(self.known_count).into_iter().chain(self.known);
        if let Some(known) = candidates.find(|known| known.as_bytes() == name) {
            self.name = known;
            self.known_count += 1;
        } else {
            self.name = utf8(name)?;
            self.unknown = Some(self.name);
        }
        seed.deserialize(BorrowedStrDeserializer::new(self.name)).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.decoder.allowance.note_place::<S::Value>();
        let value = seed.deserialize(&mut *self.decoder);
        // The cause comes first, so that it survives when a long path is cut.
        value.map_err(|error| Error::new(format_args!("{error}, in `{}`", self.name)))
    }
}

impl<'de> EnumAccess<'de> for &mut Decoder<'de> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let name = utf8(self.take_name(Tag::Variant)?)?;
        Ok((seed.deserialize(BorrowedStrDeserializer::<Error>::new(name))?, self))
    }
}

impl<'de> VariantAccess<'de> for &mut Decoder<'de> {
    type Error = Error;

    #[inline]
    fn unit_variant(self) -> Result {
        self.expect(Tag::Unit)
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.allowance.note_place::<S::Value>();
        self.nested(|decoder| seed.deserialize(decoder))
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.sequence(false, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, known: Names, visitor: V) -> Result<V::Value> {
        self.deserialize_struct("", known, visitor)
    }
}
