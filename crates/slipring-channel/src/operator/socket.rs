//! What travels on the control socket. A request is one line of JSON, and so is its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::command::{Command, Outcome};
use super::report::Report;

/// The start of every control socket's abstract name.
pub(crate) const PREFIX: &str = "slipring-control-";
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Report,
    Steer(Command),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    Report(Report),
    Done(Outcome),
    Refused(String),
}

/// A stream that times out as a whole, however its peer trickles.
struct Timed<'a>(&'a UnixStream, Instant);

impl Timed<'_> {
    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.1.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(self.left()?).and_then(|()| self.0.read(bytes))
    }
}

impl Write for Timed<'_> {
    /// The standard library sends without raising SIGPIPE.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(self.left()?).and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn write_line(stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Timed(stream, Instant::now() + PATIENCE).write_all(&line)
}

pub(crate) fn read_line(stream: &UnixStream, limit: u64) -> io::Result<Vec<u8>> {
    let (stream, mut line) = (Timed(stream, Instant::now() + PATIENCE), Vec::new());
    BufReader::new(stream.take(limit)).read_until(b'\n', &mut line).map(|_| line)
}
