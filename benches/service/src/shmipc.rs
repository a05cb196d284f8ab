//! The crate `shmipc` as a carrier, with its default settings. Its streams share one session, and its one queue each way.

use std::io;

use std::os::unix::net::SocketAddr;
use std::sync::Arc;

use shmipc::Listener;
use shmipc::compact::StreamExt;
use shmipc::config::Config;
use shmipc::session::{SessionManager, SessionManagerConfig};
use shmipc::transport::{DefaultUnixConnect, DefaultUnixListen};
use tokio::sync::OnceCell;

use crate::carrier::Carrier;

#[derive(Clone, Default)]
pub(crate) struct Shmipc(Arc<OnceCell<SessionManager<DefaultUnixConnect>>>);

impl Carrier for Shmipc {
    type Listener = Listener;
    type Stream = StreamExt;
    const NEEDS_FLUSH: bool = true;

    async fn bind(&self) -> io::Result<(Listener, String)> {
        let name =
            format!("{}/slipring-service-{}", std::env::temp_dir().display(), std::process::id());
        Ok((
            Listener::new(DefaultUnixListen, SocketAddr::from_pathname(&name)?, Config::default())
                .await?,
            name,
        ))
    }

    async fn accept(listener: &mut Listener) -> io::Result<StreamExt> {
        listener.accept().await.map(StreamExt::new)
    }

    async fn connect(&self, name: &str) -> io::Result<StreamExt> {
        let address = SocketAddr::from_pathname(name)?;
        let start = async || {
            let session =
                SessionManager::new(SessionManagerConfig::new(), DefaultUnixConnect, address)
                    .await?;
            std::fs::remove_file(name).map(|()| session)
        };
        Ok(StreamExt::new(self.0.get_or_try_init(start).await?.get_stream()?))
    }
}
