//! A generated gRPC service and its client. Plain TCP clients can call it too.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use anyhow::Result;
use futures_util::{TryStreamExt, stream};
use slipring::{Builder, Connector, Listener};
use slipring_examples::grpc::{EchoClient, EchoServer, Echoer, Note};
use tonic::Streaming;
use tonic::transport::{Endpoint, Server};

async fn serve(listener: Listener) -> Result<()> {
    Ok(Server::builder().add_service(EchoServer::new(Echoer)).serve_with_incoming(listener).await?)
}

async fn call(address: &str) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    let mut client = EchoClient::new(endpoint.connect_with_connector(Connector::new()).await?);

    let note = |text: &str| Note { text: text.into() };
    let notes = || stream::iter(["slip", "ring"].map(note));
    let text = |note: Note| note.text.escape_ascii().to_string();
    let texts = |notes: Streaming<Note>| notes.map_ok(text).try_collect::<Vec<_>>();
    println!("once:  {}", text(client.once(note("hello")).await?.into_inner()));
    println!("spell: {:?}", texts(client.spell(note("rdma")).await?.into_inner()).await?);
    println!("join:  {}", text(client.join(notes()).await?.into_inner()));
    println!("chat:  {:?}", texts(client.chat(notes()).await?.into_inner()).await?);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new().plain_tcp(true), serve, call).await
}
