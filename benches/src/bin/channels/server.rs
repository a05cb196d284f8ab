//! The second process, and how the first talks to it. A message's first byte says what to do with it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use slipring_channel::{Channel, Config, Context, Event, Polling, Transport, View};

/// Read every byte, and check that they are all alike.
const SINK: u8 = 0;
/// Answer with an empty message.
const ANSWER: u8 = 1;
/// Answer with the process's [`Cost`].
const REPORT: u8 = 2;
/// Wait in the mode whose index follows, and answer.
const MODE: u8 = 3;

pub(crate) fn modes() -> [(&'static str, Polling); 3] {
    [("Event", Polling::Event), ("Adaptive", Polling::default()), ("Busy", Polling::Busy)]
}

/// What a whole process has used: CPU seconds, and resident bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) cpu: f64,
    pub(crate) resident: f64,
}

impl Cost {
    pub(crate) fn here() -> Result<Self> {
        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?.as_secs_f64();
        let pages: f64 = std::fs::read_to_string("/proc/self/statm")?
            .split(' ')
            .nth(1)
            .context("no size")?
            .parse()?;
        Ok(Self { cpu, resident: pages * rustix::param::page_size() as f64 })
    }
}

fn prepare(cpu: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    // The housekeeper starts with the first context, and must not be pinned with us.
    Context::with(&Config::default())?;
    Ok(slipring_ring::numa::pin_to_cpu(cpu)?)
}

fn is_uniform(message: View<'_>) -> bool {
    message.chunks::<[u64; 8]>().flatten().fold(0, |bits, word| bits | word) == 0
}

fn answer(context: &mut Context, channel: Channel) -> Result<()> {
    while let Ok(Some(message)) = context.try_recv(channel) {
        match message.view().read::<[u8; 2]>(0).context("a short message")? {
            [SINK, _] => ensure!(is_uniform(message.view()), "a message is wrong"),
            [REPORT, _] => {
                let Cost { cpu, resident } = Cost::here()?;
                context.send(channel, [cpu, resident].map(f64::to_ne_bytes).as_flattened())?;
            }
            [kind, index] => {
                if kind == MODE {
                    context.tune(|tuning| tuning.polling(modes()[usize::from(index)].1))?;
                }
                context.send(channel, &[])?;
            }
        }
    }
    Ok(())
}

/// Runs two contexts on a thread each, until the input closes.
pub(crate) fn serve(cached: usize) -> Result<()> {
    prepare(1)?;
    for _ in 0..2 {
        let mut context = Context::with(&Config::from_env()?.cached_queue_pairs(cached))?;
        println!("{}", context.listen("127.0.0.1:0")?);
        std::thread::spawn(move || {
            loop {
                match context.wait(None).expect("the context failed") {
                    Some(Event::Readable(channel)) => {
                        answer(&mut context, channel).expect("the client failed")
                    }
                    Some(Event::Closed(channel)) => context.release(channel),
                    _ => {}
                }
            }
        });
    }
    std::io::stdin().lines().count();
    Ok(())
}

#[derive(Debug)]
pub(crate) struct Server {
    process: Child,
    addresses: Vec<String>,
    config: Config,
}

impl Server {
    /// Both ends keep `cached` queue pairs.
    pub(crate) fn start(transport: Transport, cached: usize) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["serve", &cached.to_string()])
            .env("SLIPRING_TRANSPORT", transport.to_string());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        let config = Config::from_env()?
            .options(|options| options.transport(transport))
            .cached_queue_pairs(cached);
        prepare(0)?;
        Ok(Self { addresses: lines.take(2).collect::<Result<_, _>>()?, process, config })
    }

    /// A new context here, for the server's context with this index.
    pub(crate) fn client(&self, index: usize) -> Result<Client> {
        let address = self.addresses.get(index).context("the server failed")?.clone();
        Ok(Client { context: Context::with(&self.config)?, address })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.process.wait();
    }
}

#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) context: Context,
    address: String,
}

impl Client {
    /// Opens channels, a few at a time, and makes a round trip on each.
    pub(crate) fn connect(&mut self, count: usize) -> Result<Vec<Channel>> {
        let mut channels = Vec::new();
        while channels.len() < count {
            let wave =
                (0..(count - channels.len()).min(16)).map(|_| self.context.connect(&self.address));
            for channel in wave.collect::<Result<Vec<_>, _>>()? {
                self.burst(channel, 0, 0)?;
                channels.push(channel);
            }
        }
        Ok(channels)
    }

    fn ask(&mut self, channel: Channel, request: [u8; 2]) -> Result<View<'_>> {
        self.context.send(channel, &request)?;
        Ok(self.context.recv(channel)?.context("the server has finished")?.view())
    }

    /// Sends `count` messages of `size` bytes, and waits until the server has read them. Returns the seconds.
    pub(crate) fn burst(&mut self, channel: Channel, count: usize, size: usize) -> Result<f64> {
        let started = Instant::now();
        for _ in 0..count {
            let mut slot = self.context.reserve(channel, size)?;
            slot.fill(SINK);
            slot.commit();
        }
        self.ask(channel, [ANSWER, 0])?;
        Ok(started.elapsed().as_secs_f64())
    }

    pub(crate) fn set_server_mode(&mut self, channel: Channel, index: usize) -> Result<()> {
        self.ask(channel, [MODE, index as u8]).map(drop)
    }

    pub(crate) fn server_cost(&mut self, channel: Channel) -> Result<Cost> {
        let [cpu, resident] =
            self.ask(channel, [REPORT, 0])?.read::<[f64; 2]>(0).context("a short report")?;
        Ok(Cost { cpu, resident })
    }

    /// Drives the context for `time`.
    pub(crate) fn rest(&mut self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.context.wait(left)?;
        }
        Ok(())
    }
}
