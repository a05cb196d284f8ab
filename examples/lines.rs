//! Sends lines of text from one process to another.
//!
//! ```text
//! cargo run --example lines -- receive 127.0.0.1:7000
//! cargo run --example lines -- send 127.0.0.1:7000 < README.md
//! ```

use std::error::Error;

use slipring_ring::{Config, Link, Listener, Receiver, Sender};

fn send(address: &str) -> Result<(), Box<dyn Error>> {
    let mut sender = Sender::new(Link::connect(address)?, &Config::default())?;
    eprintln!("connected over {}", sender.link().transport());
    for line in std::io::stdin().lines() {
        sender.send(line?.as_bytes())?;
        // The next line may be long in coming.
        sender.flush()?;
    }
    Ok(sender.close()?)
}

fn receive(address: &str) -> Result<(), Box<dyn Error>> {
    let mut listener = Listener::bind(address)?;
    eprintln!("listening on {}", listener.local_addr());
    let mut receiver = Receiver::new(listener.accept()?, &Config::default())?;
    while let Some(message) = receiver.recv()? {
        println!("{}", String::from_utf8_lossy(&message.to_vec()));
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match &arguments[..] {
        [role, address] if role == "send" => send(address),
        [role, address] if role == "receive" => receive(address),
        _ => Err("usage: lines send|receive HOST:PORT".into()),
    };
    u8::from(result.inspect_err(|error| eprintln!("{error}")).is_err()).into()
}
