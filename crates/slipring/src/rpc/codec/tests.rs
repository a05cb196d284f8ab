use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{MAX_DEPTH, MAX_ERROR_BYTES, Tag, decode, encode};

fn convert<T: DeserializeOwned>(value: impl Serialize) -> Result<T, String> {
    decode(&encode(&value)?)
}

#[track_caller]
fn assert_refused<T: DeserializeOwned + Debug>(value: impl Serialize, cause: &str) {
    let error = convert::<T>(value).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Marker;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Wrapper(Option<Option<()>>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Scalars(bool, char, i8, u64, i128, u128, Marker, Wrapper),
    Record { text: String, bytes: Vec<u8>, array: [u8; 3], time: Duration, address: SocketAddr },
    List(Vec<Value>),
    Map(BTreeMap<(i16, String), Value>),
}

fn values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Unit),
        any::<(bool, char, i8, u64, i128, u128, Option<Option<()>>)>().prop_map(
            |(a, b, c, d, e, f, g)| { Value::Scalars(a, b, c, d, e, f, Marker, Wrapper(g)) }
        ),
        any::<(String, Vec<u8>, [u8; 3], Duration, [u8; 4], u16)>().prop_map(
            |(text, bytes, array, time, host, port)| {
                Value::Record { text, bytes, array, time, address: (host, port).into() }
            }
        ),
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
            prop::collection::btree_map(any::<(i16, String)>(), inner, 0..4).prop_map(Value::Map),
        ]
    })
}

proptest! {
    #[test]
    fn equal_types_give_the_same_value(value in values()) {
        prop_assert_eq!(convert::<Value>(&value).unwrap(), value);
    }

    #[test]
    fn damaged_value_is_refused_or_read(value in values(), at: usize, byte in 0..26_u8) {
        let mut bytes = encode(&value).unwrap().to_vec();
        let at = at % bytes.len();
        prop_assert!(decode::<Value>(&bytes[..at]).is_err());
        bytes[at] = byte;
        if let Ok(other) = decode::<Value>(&bytes) {
            prop_assert_eq!(convert::<Value>(&other).unwrap(), other);
        }
    }

    #[test]
    fn number_is_kept_or_refused(number: i64, shift in 0..64, bits: u64) {
        let number = number >> shift;
        prop_assert_eq!(convert::<u32>(number).ok(), u32::try_from(number).ok());
        prop_assert_eq!(convert::<i8>(number as u128).ok(), i8::try_from(number as u128).ok());
        prop_assert!(convert::<f64>(number).is_err());
        prop_assert_eq!(convert::<f64>(f64::from_bits(bits)).unwrap().to_bits(), bits);
        if let Ok(narrow) = convert::<f32>(f64::from_bits(bits)) {
            prop_assert_eq!(f64::from(narrow).to_bits(), bits);
        }
    }
}

#[test]
fn bytes_take_one_byte_each_and_are_still_a_sequence() {
    assert_eq!(encode(&vec![200_u8; 1000]).unwrap().len(), 1005);
    assert_eq!(convert::<Vec<u16>>(vec![1_u8, 200]).unwrap(), [1, 200]);
    assert_eq!(convert::<Vec<u8>>(vec![1_u16, 200]).unwrap(), [1, 200]);
    assert_refused::<Vec<i8>>(vec![1_u8, 200], "200");
    assert_refused::<[u8; 1]>(vec![1_u8, 200], "left over");
}

#[test]
fn field_is_dropped_only_if_nothing_is_lost() {
    #[derive(Serialize)]
    struct Sent {
        key: u8,
        limit: Option<u8>,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Without {
        key: u8,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Renamed {
        key: u8,
        #[serde(default = "ten")]
        most: Option<u8>,
    }
    fn ten() -> Option<u8> {
        Some(10)
    }
    assert_eq!(convert::<Without>(Sent { key: 1, limit: None }).unwrap(), Without { key: 1 });
    assert_refused::<Without>(Sent { key: 1, limit: Some(2) }, "`limit`");
    assert_refused::<Renamed>(Sent { key: 1, limit: Some(2) }, "`limit`");
    assert_refused::<Renamed>(Sent { key: 1, limit: None }, "`limit`");
}

#[test]
fn types_that_serde_would_buffer_are_refused() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Inner {
        ratio: f32,
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        inner: Inner,
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Ratio(f32),
    }
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Ratio { ratio: f32 },
    }
    assert_refused::<Flat>(Flat { inner: Inner { ratio: 0.1 } }, "deserialize_any");
    assert_refused::<Untagged>(0.1_f64, "deserialize_any");
    assert_refused::<Tagged>(Tagged::Ratio { ratio: 0.1 }, "deserialize_any");
}

#[test]
fn both_directions_have_the_same_depth_limit() {
    #[derive(Debug, Serialize, Deserialize)]
    enum Chain {
        End,
        Link(Box<Chain>),
    }
    let chain = |depth| (0..depth).fold(Chain::End, |rest, _| Chain::Link(rest.into()));
    let deepest = encode(&chain(MAX_DEPTH)).unwrap();
    decode::<Chain>(&deepest).unwrap();
    assert!(encode(&chain(MAX_DEPTH + 1)).unwrap_err().contains("deeper than 256"));
    let deeper = [&[Tag::Variant as u8, 4], &b"Link"[..], &deepest].concat();
    assert!(decode::<Chain>(&deeper).unwrap_err().contains("deeper than 256"));
}

#[test]
fn few_bytes_cannot_take_much_memory() {
    assert_eq!(encode(&vec![(); 1000]).unwrap().len(), 1002);
    let claim = [Tag::Bytes as u8, 0xff, 0xff, 0xff, 0xff];
    assert!(decode::<Vec<u8>>(&claim).unwrap_err().contains("cut short"));
    type Page = Option<[[u64; 32]; 32]>;
    assert_eq!(convert::<Vec<Page>>(vec![None::<()>; 100]).unwrap().len(), 100);
    assert_refused::<Vec<Page>>(vec![None::<()>; 1 << 20], "far more memory");
}

#[test]
fn error_quotes_only_the_start_of_a_long_value() {
    #[derive(Debug, Deserialize)]
    #[serde(try_from = "String")]
    struct Never;
    impl TryFrom<String> for Never {
        type Error = String;

        fn try_from(text: String) -> Result<Self, String> {
            Err(text)
        }
    }
    assert!(convert::<Never>("é".repeat(100_000)).unwrap_err().len() < 2 * MAX_ERROR_BYTES);
}

#[test]
fn boxed_values_count_against_the_memory_limit() {
    type Page = Option<[[u64; 32]; 32]>;
    #[derive(Debug, Deserialize)]
    #[serde(from = "u8")]
    struct Wide(#[expect(dead_code)] Page);
    impl From<u8> for Wide {
        fn from(_: u8) -> Self {
            Self(None)
        }
    }
    let many = 10_000;
    assert_refused::<Vec<Box<Page>>>(vec![None::<()>; many], "far more memory");
    assert_refused::<Vec<(Option<Box<Page>>,)>>(vec![(Some(None::<()>),); many], "far more memory");
    assert_refused::<Vec<Wide>>(vec![0_u8; many], "far more memory");
    // What is not boxed counts only once.
    let pages = convert::<Vec<(Option<Page>,)>>(vec![(Some(None::<()>),); many / 2]).unwrap();
    assert_eq!(pages.len(), many / 2);
}

#[test]
fn wide_type_is_refused_before_the_stack_overflows() {
    #[derive(Debug)]
    struct Wide;
    impl<'de> Deserialize<'de> for Wide {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let mut locals = [0_u8; 32 << 10];
            std::hint::black_box(&mut locals);
            let rest = Option::<Self>::deserialize(deserializer);
            std::hint::black_box(&mut locals);
            rest.map(|_| Self)
        }
    }
    let chain = |links| [vec![Tag::Some as u8; links], vec![Tag::None as u8]].concat();
    decode::<Wide>(&chain(5)).unwrap();
    assert!(decode::<Wide>(&chain(250)).unwrap_err().contains("too deep for the stack"));
}

#[test]
fn bytes_can_be_read_as_newtypes() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Level(u8);
    assert_eq!(convert::<Vec<Level>>(vec![1_u8, 200]).unwrap(), [Level(1), Level(200)]);
    assert_eq!(convert::<Vec<u8>>(vec![Level(1), Level(200)]).unwrap(), [1, 200]);
}

#[test]
fn only_serdes_own_visitor_for_bytes_gets_them_in_one_copy() {
    use serde::de::{Deserializer, SeqAccess, Visitor, value};

    /// Fails with whether it was given that visitor.
    struct Probe;
    impl<'de> Deserializer<'de> for Probe {
        type Error = value::Error;
        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, value::Error> {
            Err(serde::de::Error::custom(super::byte::is_plain_vec_visitor::<V>()))
        }
        serde::forward_to_deserialize_any! {
            bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string bytes byte_buf option unit unit_struct
            newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
        }
    }
    assert_eq!(Vec::<u8>::deserialize(Probe).unwrap_err().to_string(), "true");
    assert_eq!(Vec::<Vec<u8>>::deserialize(Probe).unwrap_err().to_string(), "false");

    struct VecVisitor<T>(Vec<T>);
    impl<'de> Visitor<'de> for VecVisitor<u8> {
        type Value = Vec<u8>;
        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("bytes to reverse")
        }
        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<u8>, A::Error> {
            while let Some(byte) = items.next_element()? {
                self.0.insert(0, byte);
            }
            Ok(self.0)
        }
    }
    let bytes = encode(&vec![1_u8, 2]).unwrap();
    let reversed = super::Decoder::new(&bytes).deserialize_seq(VecVisitor(Vec::new()));
    assert_eq!((reversed.unwrap(), decode(&bytes)), (vec![2, 1], Ok(vec![1_u8, 2])));
}
