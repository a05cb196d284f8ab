//! What a tenant and a broker of version 2 exchange. A change needs a new version.

use hex_literal::hex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use slipring_fabric::{Event, Failure, Op, Remote, Work};
use zerocopy::IntoBytes;

use crate::calls::{Call, Hello, Port, Purpose, SetupCall, WireCapabilities};
use crate::records::{EventRecord, Request, queue_id};

#[track_caller]
fn assert_kept<T: Serialize + DeserializeOwned>(texts: &[&str]) {
    for text in texts {
        let value: T = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&value).unwrap(), *text);
    }
}

#[test]
fn calls() {
    assert_kept::<Hello<Purpose>>(&[
        r#"{"version":2,"wish":"Survey"}"#,
        r#"{"version":2,"wish":{"Open":{"port":"rxe0","local_ip":"10.0.0.1","completions":8,"shared_receives":true}}}"#,
    ]);
    assert_kept::<Call>(&[
        r#""Drain""#,
        r#"{"AddProtectionDomain":1}"#,
        r#"{"RemoveProtectionDomain":1}"#,
        r#"{"Register":{"protection_domain":4,"offset":1,"len":2,"access":3}}"#,
        r#"{"Deregister":1}"#,
        r#"{"Add":1}"#,
        r#"{"Destroy":1}"#,
    ]);
    let offer = format!(r#"{{"address":[{}],"partition_key":4}}"#, ["2"; 32].join(","));
    assert_kept::<SetupCall>(&[
        r#""Refresh""#,
        r#"{"Prepare":{"protection_domain":3,"send":1,"receive":2,"answering":null}}"#,
        &format!(
            r#"{{"Prepare":{{"protection_domain":3,"send":1,"receive":2,"answering":{offer}}}}}"#
        ),
        &format!(r#"{{"Connect":{{"draft":1,"peer":{offer}}}}}"#),
        r#"{"Discard":1}"#,
    ]);
    assert_kept::<Port>(&[
        r#"{"name":"rxe0:1","subnets":[["10.0.0.1",24]],"roce":true,"numa_node":0}"#,
    ]);
    assert_kept::<WireCapabilities>(&[concat!(
        r#"{"ordered_placement":true,"acknowledged":true,"immediate_data":true,"atomics":true,"#,
        r#""read_needs_remote_write":false,"needs_cpu":false,"remote_reads":false,"shared_receives":true,"inline_bytes":1,"bytes_per_second":5,"#,
        r#""max_message_bytes":2,"max_region_bytes":3,"completion_depth":4,"numa_node":null}"#
    )]);
}

#[test]
#[cfg(target_endian = "little")]
fn records() {
    let (queue, token) = (queue_id(0x1_0000_0002), 3);
    let at = Remote { key: 4, address: 5 };
    let request = |op| {
        let work = Work { op, local: None, more_ranges: 0, token, signaled: true, fenced: true };
        Request::for_work(queue, &work, Some((6, 7, 8)))
    };
    let swap = Op::CompareSwap { at, expect: 9, swap: 10 };
    let bytes = hex!(
        "07 07 0600 08000000 0200000001000000 0300000000000000 0700000000000000"
        "0500000000000000 04000000 00000000 0900000000000000 0a00000000000000"
    );
    assert_eq!(request(swap).as_bytes(), bytes);
    let (write, send) = (Op::WriteImmediate(at, 0), Op::SendImmediate(0));
    let others = [Op::Write(at), write, Op::Read(at), Op::Send, send, Op::FetchAdd(at, 0)];
    assert_eq!(others.map(|op| request(op).kind), [1, 2, 3, 4, 5, 6]);

    let received = |immediate| Event::Received { queue, token, len: 4, immediate };
    for (event, head) in [
        (Event::Completed { queue, token }, hex!("01000000 00000000 0000000000000000")),
        (received(None), hex!("02000000 00000000 0400000000000000")),
        (received(Some(5)), hex!("03000000 05000000 0400000000000000")),
        (
            Event::Failed { queue, token, cause: Failure::Denied },
            hex!("04000000 00000000 0800000000000000"),
        ),
    ] {
        let bytes = [head, hex!("0200000001000000 0300000000000000")].concat();
        assert_eq!(EventRecord::from(event).as_bytes(), bytes, "{event:?}");
    }
    let broken = EventRecord::from(Event::Broken { queue, cause: Failure::Other(6) });
    assert_eq!(broken.as_bytes()[..16], hex!("05000000 06000000 ffffffffffffffff"));
}
