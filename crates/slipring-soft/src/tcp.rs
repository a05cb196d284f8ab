//! A TCP connection as the engine's byte stream.

use std::net::{Shutdown, TcpStream};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slipring_fabric::{Error, Failure, Result};

use crate::engine::Wire;

impl Wire for TcpStream {
    const SHARES_MEMORY: bool = false;

    fn prepare(&mut self) -> Result<()> {
        self.set_nodelay(true).map_err(|e| Error::os("set TCP_NODELAY", e))
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        match recv(&*self, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH) => {
                Err(Failure::Unreachable)
            }
            Ok((0, _)) | Err(_) => Err(Failure::Disconnected),
            Ok((len, _)) => Ok(len),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize, Failure> {
        // Reading reports a dead connection, once it has delivered what the peer last sent.
        Ok(send(&*self, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).unwrap_or(0))
    }

    fn close(&mut self) {
        let _ = self.shutdown(Shutdown::Write);
    }
}
