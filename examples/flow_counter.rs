//! Counts packets and bytes by flow. For a second, a made-up capture sends it 40-byte records, which are
//! written and read in place.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use slipring::{Builder, Listener, Stream};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const FLOWS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Flow {
    addresses: [U32; 2],
    ports: [U16; 2],
    protocol: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    flow: Flow,
    number: U64,
    nanoseconds: U64,
    bytes: U64,
}

/// When the capture ends, answers with the numbers of flows, packets and bytes.
async fn count(stream: Stream) -> Result<()> {
    let (mut sender, mut receiver) = stream.into_messages()?;
    let mut flows = HashMap::<Flow, (u64, u64)>::new();
    while let Some(packet) = receiver.recv_with(|view| view.read::<Packet>(0)).await? {
        let packet = packet.context("a record is too short")?;
        let (packets, bytes) = flows.entry(packet.flow).or_default();
        (*packets, *bytes) = (*packets + 1, bytes.wrapping_add(packet.bytes.get()));
    }
    let (packets, bytes) =
        flows.values().fold((0, 0_u64), |sum, flow| (sum.0 + flow.0, sum.1.wrapping_add(flow.1)));
    sender.send([flows.len() as u64, packets, bytes].map(U64::new).as_bytes()).await?;
    Ok(sender.close().await?)
}

async fn serve(listener: Listener) -> Result<()> {
    loop {
        let (stream, peer) = listener.accept().await?;
        tokio::spawn(async move {
            count(stream).await.inspect_err(|error| eprintln!("{peer}: {error}"))
        });
    }
}

async fn capture(address: &str) -> Result<()> {
    let stream = Stream::connect(address).await?;
    let (transport, (mut sender, mut receiver)) = (stream.transport(), stream.into_messages()?);
    let (started, mut packets, mut bytes) = (Instant::now(), 0, 0);
    while let time = started.elapsed()
        && (time.as_secs() < 1 || packets < FLOWS)
    {
        let flow = Flow {
            addresses: [0xc000_0201, 0xc000_0202].map(U32::new),
            ports: [1024 + (packets % FLOWS) as u16, 443].map(U16::new),
            protocol: 6.into(),
        };
        let (number, nanoseconds) = (packets.into(), (time.as_nanos() as u64).into());
        let packet = Packet { flow, number, nanoseconds, bytes: (64 + packets % 1437).into() };
        sender
            .send_with(size_of::<Packet>(), |room| room.copy_from_slice(packet.as_bytes()))
            .await?;
        (packets, bytes) = (packets + 1, bytes + packet.bytes.get());
    }
    sender.close().await?;
    let counted = receiver.recv_with(|view| view.read::<[U64; 3]>(0)).await?.flatten();
    ensure!(counted == Some([FLOWS, packets, bytes].map(U64::new)), "the counter saw {counted:?}");
    println!(
        "{packets} packets of {FLOWS} flows counted in {:.1?}, by {transport}",
        started.elapsed()
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new(), serve, capture).await
}
