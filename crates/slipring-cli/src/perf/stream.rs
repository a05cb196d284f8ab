//! A stream of bytes as the layer that is measured: ours, or with the same code tokio's TCP.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use slipring::{Builder, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::job::{Job, Test};
use super::payload;
use super::rounds::{Near, cpu_time};
use super::transport::TransportReport;

pub(super) async fn connect(
    job: &Job,
    address: SocketAddr,
    builder: Builder,
) -> Result<(End<Stream>, TransportReport)> {
    let stream = builder.connect(address).await?;
    let transport_report = TransportReport::of_stream(&stream);
    Ok((End::new(job, stream), transport_report))
}

pub(super) async fn connect_plain(
    job: &Job,
    address: SocketAddr,
) -> Result<(End<TcpStream>, TransportReport)> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let transport_report = TransportReport {
        transport: "tcp".into(),
        reason: String::new(),
        route: "tokio's TcpStream".into(),
        moves: None,
        paths: Vec::new(),
    };
    Ok((End::new(job, socket), transport_report))
}

#[derive(Debug)]
pub(super) struct End<S> {
    stream: BufReader<S>,
    test: Test,
    message: Vec<u8>,
    /// Messages in earlier rounds.
    done: u64,
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> End<S> {
    pub(super) fn new(job: &Job, stream: S) -> Self {
        // A flood of short messages is read in bulk, as a real reader would.
        let bulk = if job.test == Test::Rate && job.size < 16 << 10 { 64 << 10 } else { 1 };
        Self {
            stream: BufReader::with_capacity(bulk, stream),
            test: job.test,
            message: vec![0; job.size],
            done: 0,
        }
    }

    async fn send(&mut self, number: u64) -> Result<()> {
        payload::fill(&mut self.message, number);
        Ok(self.stream.write_all(&self.message).await?)
    }

    async fn receive(&mut self, number: u64) -> Result<()> {
        self.stream.read_exact(&mut self.message).await?;
        ensure!(
            payload::check_copy(&self.message, number),
            "message {number} arrived with wrong contents"
        );
        Ok(())
    }

    fn next_numbers(&mut self, messages: u64) -> std::ops::Range<u64> {
        let first = self.done;
        self.done = first.saturating_add(messages);
        first..self.done
    }

    /// The far end of a whole run.
    pub(super) async fn answer(mut self) -> Result<()> {
        loop {
            let messages = match self.stream.read_u64_le().await {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                messages => messages?,
            };
            for number in self.next_numbers(messages) {
                self.receive(number).await?;
                if self.test == Test::Latency {
                    self.send(number).await?;
                }
            }
            self.stream.write_u64_le(cpu_time().as_nanos() as u64).await?;
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Near for End<S> {
    /// A trip runs from one write to the next, as for the other layers.
    async fn exchange(&mut self, messages: u64, trips: &mut Histogram<u64>) -> Result<Duration> {
        self.stream.write_u64_le(messages).await?;
        let mut last = None;
        let mut lap = |last: &mut Option<Instant>| {
            let now = Instant::now();
            if let Some(last) = last.replace(now) {
                trips.saturating_record((now - last).as_nanos() as u64);
            }
        };
        for number in self.next_numbers(messages) {
            self.send(number).await?;
            if self.test == Test::Latency {
                lap(&mut last);
                self.receive(number).await?;
            }
        }
        lap(&mut last);
        Ok(Duration::from_nanos(self.stream.read_u64_le().await?))
    }
}
