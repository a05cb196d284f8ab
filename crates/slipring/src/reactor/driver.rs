//! The task that polls a shard for those who wait on it.
//!
//! After traffic it polls in short slices, and between two it lets the runtime run all else and look at its
//! timers and sockets. When that stops paying it arms the context and sleeps.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slipring_channel::Context;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::keeper::{self, Timer};
use super::shard::{Pace, Service, Shard};
use super::{Luck, Pool, watch_fd};

/// The longest that another task waits for a driver that finds nothing.
const SLICE: Duration = Duration::from_micros(10);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(5);

/// Makes a shard, and spawns its driver and its keeper on the current runtime.
pub(super) fn start(pool: Arc<Pool>) -> io::Result<Arc<Shard>> {
    let context = Context::with(&pool.settings.config)?;
    let bell = watch_fd(context.shared_fd())?;
    let shard = Shard::new(pool, context, Timer::new()?)?;
    let [service, keeping] = [(); Service::COUNT].map(|()| Service(shard.clone()));
    let mut driver =
        Driver { service, bell, spinning_since: None, luck: Luck::default(), crowded: false };
    let note = |error: io::Error| tracing::trace!(target: "slipring", %error, "a context stops");
    tokio::spawn(async move { keeper::keep(&keeping).await.map_err(note) });
    tokio::spawn(async move { driver.run().await.map_err(note) });
    Ok(shard)
}

#[derive(Debug)]
struct Driver {
    service: Service,
    /// The context's descriptor.
    bell: AsyncFd<Arc<OwnedFd>>,
    spinning_since: Option<Instant>,
    luck: Luck,
    /// Another thread wants this core, and may well be the peer.
    crowded: bool,
}

impl Driver {
    async fn run(&mut self) -> io::Result<()> {
        loop {
            let (pace, rouse) = (self.step()?, &self.service.0.rouse);
            match pace {
                Pace::Polling => tokio::task::yield_now().await,
                Pace::StandingBy => rouse.notified().await,
                Pace::Asleep => tokio::select! {
                    biased;
                    () = rouse.notified() => {}
                    rung = self.bell.readable() => rung?.clear_ready(),
                },
            }
        }
    }

    /// Polls, and decides what to do next.
    fn step(&mut self) -> io::Result<Pace> {
        let Self { service: Service(shard), bell, spinning_since, luck, crowded } = self;
        let Some(mut locked) = shard.try_lock() else {
            std::thread::yield_now();
            return Ok(Pace::Polling);
        };
        locked.note_run()?;
        locked.set_polling();
        locked.state.driven = true;
        let (started, longest) = (Instant::now(), shard.pool.settings.spin);
        let used = std::mem::take(&mut locked.state.used);
        let in_time = spinning_since.map(|since| started - since < longest);

        locked.take_events()?;
        let awaited = locked.is_awaited();
        let spins = awaited && in_time == Some(true);
        // After a use, other tasks may be ready to run.
        let slice = if used || *crowded { Duration::ZERO } else { SLICE };
        while spins && !(locked.has_woken() || shard.is_wanted() || started.elapsed() >= slice) {
            locked.take_events()?;
        }
        if locked.has_woken() {
            in_time.into_iter().for_each(|won| luck.note(won));
            // A peer that has been served will soon ask again, and no task will use the context meanwhile.
            *spinning_since = (locked.has_served() && !longest.is_zero()).then(Instant::now);
            return Ok(Pace::Polling);
        } else if !awaited && used {
            (locked.state.pace, *spinning_since) = (Pace::StandingBy, None);
            return Ok(Pace::StandingBy);
        } else if spins {
            drop(locked);
            if used {
                *spinning_since = Some(started);
            } else {
                let before = Instant::now();
                std::thread::yield_now();
                *crowded = before.elapsed() >= CROWDED;
            }
            return Ok(Pace::Polling);
        } else if in_time == Some(false) {
            luck.note(false);
        }

        *spinning_since = (used && !longest.is_zero() && luck.dares()).then_some(started);
        if spinning_since.is_none() {
            // What tokio has seen so far is out of date, and would end the sleep at once.
            let _ =
                bell.try_io(Interest::READABLE, |_| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
            if locked.context()?.arm()? {
                locked.state.pace = Pace::Asleep;
            }
        }
        Ok(locked.state.pace)
    }
}
