//! X-RDMA's storm of 4,096 connections, on simulated adapters whose slow calls take as long as on hardware.

use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use slipring_channel::sim::{CallTimes, Profile, Simulation};
use slipring_channel::{Config, Context, Event, Transport};

const CONNECTIONS: usize = 4096;
const STEP: Duration = Duration::from_micros(250);

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

struct Storm {
    simulation: Simulation,
    client: Context,
    server: Context,
    /// The CPU time of each poll that had work, with the attempt to sleep before it, in µs.
    polls: Histogram<u64>,
    connected: usize,
}

impl Storm {
    /// Lets the contexts do all that they can, and then time pass. The server closes what the client has.
    fn step(&mut self) -> Result<()> {
        self.simulation.step();
        self.simulation.network().settle();
        for context in [&mut self.client, &mut self.server] {
            loop {
                let started = thread_time();
                if context.arm()? {
                    break;
                }
                let event = context.poll()?;
                self.polls.record((thread_time() - started).as_micros() as u64)?;
                match event {
                    Some(Event::Connected(channel)) => {
                        ensure!(
                            context.status(channel)?.transport == Some(Transport::Sim),
                            "a channel is on TCP"
                        );
                        self.connected += 1;
                    }
                    Some(Event::Readable(channel) | Event::Closed(channel)) => {
                        context.release(channel)
                    }
                    _ => {}
                }
            }
        }
        self.simulation.advance(STEP);
        Ok(())
    }

    /// Opens all the connections at once, and then closes them. Returns how long the opening took.
    fn blow(&mut self, address: std::net::SocketAddr) -> Result<Duration> {
        let started = self.simulation.network().now();
        let channels = (0..CONNECTIONS)
            .map(|_| self.client.connect(address))
            .collect::<Result<Vec<_>, _>>()?;
        self.connected = 0;
        while self.connected < CONNECTIONS {
            self.step()?;
        }
        let took = self.simulation.network().now() - started;
        channels.into_iter().for_each(|channel| self.client.release(channel));
        while self.simulation.network().census().queue_pairs > 0 {
            self.step()?;
        }
        Ok(took)
    }
}

pub(crate) fn run() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let (simulation, mut profile) = (Simulation::new(1), Profile::mlx5_roce());
    (profile.call_times, profile.capabilities.completion_depth) = (CallTimes::HARDWARE, 1 << 18);
    let config = Config::default().cached_queue_pairs(CONNECTIONS);
    let context = || simulation.process(Some(profile.clone())).context(&config);
    let (client, mut server) = (context()?, context()?);
    let address = server.listen("10.0.0.1:7000")?;
    let mut storm = Storm { simulation, client, server, polls: Histogram::new(3)?, connected: 0 };
    println!(
        "\n| Simulated storm of 4,096 connections | Time to connect all | Slow calls on polling threads | CPU time of a poll: p99, p99.9, longest |"
    );
    println!("|---|---|---|---|");
    for name in ["With no cached queue pair", "With all cached"] {
        storm.polls.reset();
        let took = storm.blow(address)?.as_secs_f64();
        let [p99, p999, longest] =
            [0.99, 0.999, 1.0].map(|quantile| storm.polls.value_at_quantile(quantile));
        println!(
            "| {name} | {took:.2} s | {} µs | {p99}, {p999}, {longest} µs |",
            storm.simulation.blocked_time().as_micros()
        );
    }
    Ok(())
}
