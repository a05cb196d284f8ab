//! Whatever a request holds, a typed method answers it or fails, and does not panic.
#![no_main]

use std::collections::BTreeMap;

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use slipring::rpc::{Method, Request, Router};
use tower_service::Service;

#[derive(Serialize, Deserialize)]
enum Value {
    Unit,
    Numbers(u8, i64, u128, f32, char),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
    Struct { flag: bool, inner: Option<Box<Value>> },
}

const ECHO: Method<Value, Value> = Method::new("echo");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut router = Router::new().method(ECHO, |value, _| async { Ok(value) });
    assert!(router.call(Request::new("echo", bytes.to_vec())).now_or_never().is_some());
});
