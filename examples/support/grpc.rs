//! An ordinary tonic service, which knows nothing of Slipring.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
pub use generated::Note;
pub use generated::echo_client::EchoClient;
pub use generated::echo_server::{Echo, EchoServer};
use tonic::{Request, Response, Result, Streaming};

#[allow(missing_docs, unreachable_pub)]
mod generated {
    tonic::include_proto!("echo");
}

/// Implements [`Echo`].
#[derive(Debug, Clone, Copy)]
pub struct Echoer;

#[tonic::async_trait]
impl Echo for Echoer {
    type SpellStream = BoxStream<'static, Result<Note>>;
    type ChatStream = Streaming<Note>;

    async fn once(&self, request: Request<Note>) -> Result<Response<Note>> {
        Ok(Response::new(request.into_inner()))
    }

    async fn spell(&self, request: Request<Note>) -> Result<Response<Self::SpellStream>> {
        let letters = stream::iter(request.into_inner().text);
        Ok(Response::new(letters.map(|byte| Ok(Note { text: vec![byte] })).boxed()))
    }

    async fn join(&self, request: Request<Streaming<Note>>) -> Result<Response<Note>> {
        Ok(Response::new(Note {
            text: request.into_inner().map_ok(|note| note.text).try_concat().await?,
        }))
    }

    async fn chat(&self, request: Request<Streaming<Note>>) -> Result<Response<Self::ChatStream>> {
        Ok(Response::new(request.into_inner()))
    }
}
