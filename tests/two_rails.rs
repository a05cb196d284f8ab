//! One guest's part in a checked transfer over two rails whose rate, delay and loss it changes.
//!
//! Guest 1 runs `two-rails server`. Guest 2 runs `two-rails flaps N`, which takes each rail down N times, or
//! `two-rails rates ROUNDS`, which prints a table. It changes network settings, and belongs in a guest.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slipring_channel::remote::{Grant, Posting, Region, Request, Rights, Ticket};
use slipring_channel::{Channel, Config, Context, Error, Event, Polling, Transport};
use slipring_tests::shell;

const SERVER: &str = "192.0.2.1:7490";
const MESSAGE_BYTES: usize = 256 << 10;
const GRANT_BYTES: usize = 4 << 20;
const WRITE_BYTES: usize = 512 << 10;
/// Each rail's limit. The emulated guests can do about five times that in all.
const MEGABITS: u32 = 40;
const SECOND: Duration = Duration::from_secs(1);

/// Resending after 1 s. These slow links queue for longer than the default allows.
const PATIENT: u8 = 18;
/// The default, with which an adapter gives up in 2 s.
const PROMPT: u8 = 16;

fn context(rails: usize, retry_timeout: u8) -> Context {
    let config = Config::default()
        .options(|options| options.rails(rails).verbs(|verbs| verbs.retry_timeout(retry_timeout)))
        .tuning(|tuning| {
            tuning.polling(Polling::Event).timeout(60 * SECOND).peer_timeout(60 * SECOND)
        });
    Context::with(&config).unwrap()
}

/// Bytes that differ for each `number`, and are cheap to make.
fn pattern(number: u64, len: usize) -> Vec<u8> {
    let mut line = [0; 1021];
    fastrand::Rng::with_seed(number).fill(&mut line);
    let mut bytes = line.repeat(len.div_ceil(line.len()));
    bytes.truncate(len);
    bytes
}

/// Message `number`. One in eight is long, and the rest are of any shorter length.
fn message(number: u64) -> Vec<u8> {
    let most = MESSAGE_BYTES >> (number % 8 * 2);
    pattern(
        number,
        if number.is_multiple_of(8) {
            most
        } else {
            fastrand::Rng::with_seed(number).usize(..most)
        },
    )
}

/// Lends each client memory and checks its messages, until one sends none.
fn serve() {
    let mut context = context(2, PATIENT);
    context.listen(SERVER).unwrap();
    loop {
        let channel = context.accept().unwrap();
        let grant = context.grant(
            channel,
            &Region::new(GRANT_BYTES).unwrap().share(),
            Rights::READ | Rights::WRITE,
        );
        context.send(channel, &grant.unwrap().to_bytes()).unwrap();
        let mut number = 0;
        while let Some(next) = context.recv(channel).unwrap() {
            assert!(next.to_vec() == message(number), "message {number} is wrong");
            number += 1;
        }
        let status = context.status(channel).unwrap();
        context.close(channel).unwrap();
        if status.paths.is_empty() {
            return;
        }
    }
}

struct Client {
    context: Context,
    channel: Channel,
    grant: Grant,
    /// What it keeps going.
    sends: bool,
    writes: bool,
    /// The next message, and the bytes of those before it.
    next: (u64, Vec<u8>),
    sent_bytes: u64,
    /// Requests under way, each with the write whose bytes it must read. Writes are numbered, and go round the grant.
    requests: VecDeque<(Ticket, Option<u64>)>,
    written: u64,
    landed_bytes: u64,
}

impl Client {
    fn connect(rails: usize, retry_timeout: u8, (sends, writes): (bool, bool)) -> Self {
        let mut context = context(rails, retry_timeout);
        let channel = context.connect(SERVER).unwrap();
        let grant =
            Grant::from_bytes(context.recv(channel).unwrap().unwrap().view().read(0).unwrap());
        let (sent_bytes, requests, written, landed_bytes) = Default::default();
        let next = (0, message(0));
        Self {
            context,
            channel,
            grant,
            sends,
            writes,
            next,
            sent_bytes,
            requests,
            written,
            landed_bytes,
        }
    }

    fn delivered_bytes(&self) -> f64 {
        let held = self.context.status(self.channel).unwrap().unacknowledged_bytes;
        (self.sent_bytes + self.landed_bytes) as f64 - held as f64
    }

    fn working_rails(&self) -> usize {
        self.context
            .status(self.channel)
            .unwrap()
            .paths
            .iter()
            .filter(|path| path.trouble.is_none())
            .count()
    }

    fn top_up(&mut self) {
        while self.sends {
            match self.context.try_send(self.channel, &self.next.1) {
                Err(Error::WouldBlock) => break,
                sent => sent.unwrap(),
            }
            self.sent_bytes += self.next.1.len() as u64;
            self.next = (self.next.0 + 1, message(self.next.0 + 1));
        }
        while let Some(&(ticket, expected)) = self.requests.front() {
            let region = match self.context.try_complete(self.channel, ticket) {
                Err(failed) if matches!(failed.error(), Error::WouldBlock) => break,
                outcome => outcome.unwrap().region.unwrap(),
            };
            match expected {
                Some(number) => {
                    assert!(*region == pattern(number, WRITE_BYTES), "write {number} is wrong")
                }
                None => self.landed_bytes += WRITE_BYTES as u64,
            }
            self.requests.pop_front();
        }
        while self.writes && self.requests.len() < GRANT_BYTES / WRITE_BYTES {
            let (number, offset) =
                (self.written, self.written * WRITE_BYTES as u64 % GRANT_BYTES as u64);
            let mut submit = |request, expected| {
                self.requests
                    .push_back((self.context.submit(self.channel, request).unwrap(), expected))
            };
            submit(Request::write(self.grant, offset, pattern(number, WRITE_BYTES)), None);
            if self.sends {
                submit(Request::read(self.grant, offset, vec![0; WRITE_BYTES]), Some(number));
            }
            self.written += 1;
        }
    }

    /// Keeps the transfer going for `time`, and returns the megabits a second that arrived.
    fn run(&mut self, time: Duration) -> f64 {
        let (started, before) = (Instant::now(), self.delivered_bytes());
        while let Some(left) = time.checked_sub(started.elapsed()) {
            self.top_up();
            assert_ne!(self.context.wait(left).unwrap(), Some(Event::Closed(self.channel)));
        }
        8e-6 * (self.delivered_bytes() - before) / started.elapsed().as_secs_f64()
    }

    /// The server has then checked every message.
    fn close(mut self) {
        (self.sends, self.writes) = (false, false);
        while !self.requests.is_empty() {
            self.run(SECOND / 10);
        }
        let status = self.context.status(self.channel).unwrap();
        assert_eq!((status.transport, status.moves), (Some(Transport::Verbs), 0), "{status:#?}");
        self.context.finish(self.channel).unwrap();
        assert!(self.context.recv(self.channel).unwrap().is_none());
        self.context.close(self.channel).unwrap();
    }
}

/// Limits what this guest sends on a rail.
fn shape(rail: usize, megabits: u32, more: &str) {
    shell(&format!(
        "tc qdisc replace dev eth{rail} root netem limit 10000 rate {megabits}mbit {more}"
    ));
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn flaps(count: usize) {
    (0..2).for_each(|rail| shape(rail, MEGABITS, ""));
    let mut client = Client::connect(2, PROMPT, (true, true));
    client
        .context
        .set_posting(client.channel, Posting::default().window_bytes(WRITE_BYTES))
        .unwrap();
    client.run(3 * SECOND);
    let (before, mut rates, mut returns) = (client.run(4 * SECOND), Vec::new(), Vec::new());
    for flap in 0..2 * count {
        let rail = flap % 2;
        if flap / 2 % 2 == 0 {
            shape(rail, MEGABITS, "loss 100%");
            client.run(5 * SECOND / 2);
            shape(rail, MEGABITS, "");
        } else {
            shell(&format!("ip link set eth{rail} down"));
            client.run(5 * SECOND / 2);
            shell(&format!("ip link set eth{rail} up"));
        }
        let returned = Instant::now();
        let sent =
            |client: &Client| client.context.status(client.channel).unwrap().paths[rail].sent_bytes;
        let wanted = sent(&client) + (1 << 20);
        while client.working_rails() < 2 || sent(&client) < wanted {
            assert!(
                returned.elapsed() < 90 * SECOND,
                "{:#?}",
                client.context.status(client.channel)
            );
            client.run(SECOND / 10);
        }
        returns.push(returned.elapsed().as_secs_f64());
        rates.push(client.run(2 * SECOND));
    }
    let (status, last) = (client.context.status(client.channel).unwrap(), client.run(4 * SECOND));
    println!(
        "{} flaps under {} messages and {} writes, all checked; {:.1} of {:.1} MiB of messages went again",
        2 * count,
        status.sent,
        client.written,
        status.resent_bytes as f64 / f64::from(1 << 20),
        client.sent_bytes as f64 / f64::from(1 << 20),
    );
    println!(
        "Mb/s: {before:.1} before, a median of {:.1} after a flap, {last:.1} at the end",
        median(rates)
    );
    println!(
        "a rail had carried 1 MiB again a median of {:.1} s after its return",
        median(returns)
    );
    client.close();
}

fn rates(rounds: usize) {
    let cases = [
        ("One rail", 1, MEGABITS, [2, 2]),
        ("Two rails", 2, MEGABITS, [2, 2]),
        ("Two rails, the second with 32 times the delay", 2, MEGABITS, [2, 64]),
        ("Two rails, the second with a quarter of the rate", 2, MEGABITS / 4, [2, 2]),
    ];
    let mut samples = cases.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..rounds {
        for ((_, rails, second, delays), samples) in cases.iter().zip(&mut samples) {
            shape(0, MEGABITS, &format!("delay {}ms", delays[0]));
            shape(1, *second, &format!("delay {}ms", delays[1]));
            for (load, samples) in [(true, false), (false, true)].into_iter().zip(samples) {
                let mut client = Client::connect(*rails, PATIENT, load);
                client.run(5 * SECOND);
                samples.push(client.run(15 * SECOND));
                client.close();
            }
        }
    }
    println!(
        "\n| {MEGABITS} Mb/s a rail: Mb/s, and as a multiple of one rail | Messages | Remote writes |\n|---|---|---|"
    );
    let medians = samples.map(|samples| samples.map(median));
    for ((name, ..), row) in cases.iter().zip(medians) {
        let [messages, writes] =
            [0, 1].map(|load| format!("{:.1}, {:.2}", row[load], row[load] / medians[0][load]));
        println!("| {name} | {messages} | {writes} |");
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (role, count) = (
        arguments.first().map(String::as_str),
        arguments.get(1).and_then(|count| count.parse().ok()),
    );
    if role == Some("server") {
        return serve();
    }
    while std::net::TcpStream::connect(SERVER).is_err() {
        std::thread::sleep(SECOND / 10);
    }
    match (role, count) {
        (Some("flaps"), Some(count @ 1..)) => flaps(count),
        (Some("rates"), Some(rounds @ 1..)) => rates(rounds),
        _ => panic!("say server, flaps N or rates ROUNDS"),
    }
    shell("tc qdisc del dev eth0 root; tc qdisc del dev eth1 root");
    // A client on TCP ends the server.
    let mut last =
        Context::with(&Config::default().options(|options| options.transport(Transport::Tcp)))
            .unwrap();
    let channel = last.connect(SERVER).unwrap();
    last.finish(channel).unwrap();
    while last.recv(channel).unwrap().is_some() {}
    last.close(channel).unwrap();
}
