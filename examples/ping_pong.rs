//! A ping-pong over a channel. Run it with no argument, or on two hosts as `--listen HOST:PORT` and
//! `HOST:PORT`.

use std::time::Instant;

use slipring_channel::{Context, Result};

fn pong(mut context: Context) -> Result<()> {
    let channel = context.accept()?;
    while let Some(ping) = context.recv(channel)? {
        let bytes = ping.to_vec();
        context.send(channel, &bytes)?;
    }
    Ok(context.close(channel)?)
}

fn ping(address: &str) -> Result<()> {
    let mut context = Context::new()?;
    let (channel, started) = (context.connect(address)?, Instant::now());
    for number in 0..2000_u32 {
        context.send(channel, &number.to_le_bytes())?;
        assert_eq!(
            context.recv(channel)?.map(|pong| pong.to_vec()),
            Some(number.to_le_bytes().into())
        );
    }
    let status = context.status(channel)?;
    println!("{} round trips in {:.1?} on {}", status.sent, started.elapsed(), status.route);
    Ok(context.close(channel)?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let mut server = Context::new()?;
    match &arguments[..] {
        [flag, address] if flag == "--listen" => server.listen(address).and_then(|_| pong(server)),
        [address] => ping(address),
        _ => {
            let address = server.listen("127.0.0.1:0")?;
            let server = std::thread::spawn(|| pong(server));
            ping(&address.to_string()).and_then(|()| server.join().expect("the server panicked"))
        }
    }
}
