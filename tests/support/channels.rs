//! What the tests of channels share.

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use slipring_channel::{Channel, Config, Context, Error, Event, Transport};

use crate::message;

const PATIENCE: Duration = Duration::from_secs(120);

/// The defaults, but a wait that would never end fails the test.
pub fn config(transport: impl Into<Option<Transport>>) -> Config {
    let config = Config::from_env()
        .unwrap()
        .options(|options| options.transport(transport).connect_timeout(PATIENCE / 2));
    config.tuning(|tuning| tuning.timeout(PATIENCE))
}

/// The client's and the server's end of a channel.
pub fn pair(config: &Config) -> ((Context, Channel), (Context, Channel)) {
    let [mut client, mut server] = [(); 2].map(|()| Context::with(config).unwrap());
    let (near, mut far) = (client.connect(server.listen("127.0.0.1:0").unwrap()).unwrap(), None);
    loop {
        let status =
            client.wait(Duration::from_millis(1)).and_then(|_| client.status(near)).unwrap();
        assert!(status.error.is_none(), "{status:?}");
        far = far.or(server.poll().unwrap().map(Event::channel));
        if let (Some(far), Some(_)) = (far, status.transport) {
            return ((client, near), (server, far));
        }
    }
}

/// Sends every message back, until `count` channels have ended.
pub fn echo(mut context: Context, mut count: usize) {
    // For each channel, a message that found no room.
    let mut waiting = HashMap::new();
    while count > 0 {
        let event = context.wait(PATIENCE).unwrap().expect("the server was left alone");
        let channel = event.channel();
        if event == Event::Closed(channel) {
            context.release(channel);
            count -= 1;
        }
        while let Some(bytes) =
            waiting.remove(&channel).or_else(|| Some(context.try_recv(channel).ok()??.to_vec()))
        {
            if matches!(context.try_send(channel, &bytes), Err(Error::WouldBlock)) {
                waiting.insert(channel, bytes);
                break;
            }
        }
    }
}

/// Runs [`echo`] on a thread, and returns where it listens.
pub fn echo_server(config: &Config, count: usize) -> (SocketAddr, JoinHandle<()>) {
    let mut context = Context::with(config).unwrap();
    (context.listen("127.0.0.1:0").unwrap(), std::thread::spawn(move || echo(context, count)))
}

/// Sends these messages as fast as they are taken, and checks their echoes. It calls `meanwhile` often.
pub fn echo_all(
    context: &mut Context,
    channel: Channel,
    numbers: Range<u64>,
    longest: usize,
    mut meanwhile: impl FnMut(&mut Context),
) {
    let (mut unsent, mut expected) = (numbers.clone().peekable(), numbers.peekable());
    while let Some(&number) = expected.peek() {
        meanwhile(context);
        let sent = unsent.peek().map(|&next| context.try_send(channel, &message(next, longest)));
        match (sent, context.try_recv(channel)) {
            (Some(Err(error)), _) | (_, Err(error)) if !matches!(error, Error::WouldBlock) => {
                panic!("{error}")
            }
            (sent, received) => {
                if let Ok(echo) = received {
                    assert!(
                        echo.unwrap().to_vec() == message(number, longest),
                        "echo {number} is wrong"
                    );
                    expected.next();
                } else if !matches!(sent, Some(Ok(()))) {
                    context.wait(PATIENCE).unwrap().expect("the echo stalled");
                }
                unsent.next_if(|_| matches!(sent, Some(Ok(()))));
            }
        }
    }
}

/// A TCP proxy that gives each connection to the next of its backends. It runs until the process ends.
#[derive(Debug)]
pub struct Balancer {
    /// Where it listens.
    pub address: SocketAddr,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
}

impl Balancer {
    /// Starts it.
    pub fn start(address: &str, backends: Vec<SocketAddr>) -> Self {
        let (listener, sockets) =
            (TcpListener::bind(address).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let balancer = Self { address: listener.local_addr().unwrap(), sockets: sockets.clone() };
        std::thread::spawn(move || {
            for (client, backend) in listener.incoming().flatten().zip(backends.iter().cycle()) {
                let Ok(server) = TcpStream::connect(backend) else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let [mut from, mut to] = [from, to].map(|socket| socket.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                    });
                }
                sockets.lock().unwrap().extend([client, server]);
            }
        });
        balancer
    }

    /// Breaks every connection, losing what is on its way.
    pub fn cut(&self) {
        self.sockets.lock().unwrap().iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }

    /// Ignores all that the client of connection `index` sends from now on, without a word.
    pub fn forget(&self, index: usize) {
        crate::drop_incoming_packets(&self.sockets.lock().unwrap()[2 * index]);
    }

    /// How many connections it has ever passed on.
    pub fn connections(&self) -> usize {
        self.sockets.lock().unwrap().len() / 2
    }
}
