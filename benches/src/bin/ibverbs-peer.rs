//! A 64-byte SEND ping-pong between two threads, written with the `ibverbs` crate.
//!
//! `ibverbs-peer DEVICE GID_INDEX SECONDS` prints the mean round trip in nanoseconds.
#![allow(unsafe_code)]

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ibverbs::{QueuePairEndpoint, ibv_qp_type, ibv_wc};

const RECEIVED: u64 = 1;

/// One end. The one with a `duration` serves first, and ends the game with a message of zeros.
fn play(
    (name, gid_index): (&str, u32),
    (tell, hear): (Sender<QueuePairEndpoint>, Receiver<QueuePairEndpoint>),
    duration: Option<Duration>,
) -> Result<f64> {
    let devices = ibverbs::devices()?;
    let device = devices.iter().find(|d| d.name().is_some_and(|n| n.to_bytes() == name.as_bytes()));
    let context = device.context("no such device")?.open()?;
    let (completions, domain) = (context.create_cq(256, 0)?, context.alloc_pd()?);
    let mut buffer = domain.allocate::<u8>(128)?;
    let mut builder = domain.create_qp(&completions, &completions, ibv_qp_type::IBV_QPT_RC);
    let prepared = builder.set_gid_index(gid_index).set_max_send_wr(128).set_timeout(16).build()?;
    tell.send(prepared.endpoint())?;
    let (own, peer) = (prepared.endpoint(), hear.recv()?);
    let mut queue = prepared.handshake(peer)?;
    // SAFETY: the buffer outlives the queue pair, and is read only after its completion.
    unsafe { queue.post_receive(&mut buffer, 64..128, RECEIVED) }?;
    tell.send(own)?;
    hear.recv()?;

    let (started, mut trips, mut sending) = (Instant::now(), 0_u32, 0);
    let mut serve = duration.is_some();
    loop {
        let over = duration.is_some_and(|duration| started.elapsed() >= duration);
        if serve {
            buffer[..64].fill(u8::from(!over));
            // SAFETY: the buffer outlives the queue pair, and the peer has answered the last SEND.
            unsafe { queue.post_send(&mut buffer, 0..64, 0) }?;
            sending += 1;
        }
        let mut waiting = true;
        while if over { sending > 0 } else { waiting } {
            for completion in completions.poll(&mut [ibv_wc::default(); 4])? {
                ensure!(completion.is_valid(), "a completion failed: {:?}", completion.error());
                waiting &= completion.wr_id() != RECEIVED;
                sending -= u32::from(completion.wr_id() != RECEIVED);
            }
        }
        if over || buffer[64..] == [0; 64] {
            return Ok(started.elapsed().as_nanos() as f64 / f64::from(trips.max(1)));
        }
        // SAFETY: as above.
        unsafe { queue.post_receive(&mut buffer, 64..128, RECEIVED) }?;
        (serve, trips) = (true, trips + 1);
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, gid_index, seconds] = &arguments[..] else {
        bail!("usage: ibverbs-peer DEVICE GID_INDEX SECONDS");
    };
    let (port, duration) =
        ((&**device, gid_index.parse()?), Duration::from_secs_f64(seconds.parse()?));
    let ((to_far, from_near), (to_near, from_far)) = (channel(), channel());
    std::thread::scope(|scope| {
        scope.spawn(move || play(port, (to_near, from_near), None).expect("the far end failed"));
        println!("{:.0}", play(port, (to_far, from_far), Some(duration))?);
        Ok(())
    })
}
