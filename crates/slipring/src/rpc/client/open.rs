//! Connecting to a server, and greeting it.

use std::io;
use std::sync::{Arc, LazyLock};

use tokio::io::AsyncWriteExt;
use tracing::Instrument;

use super::connection::Connection;
use super::task::Task;
use crate::Builder;
use crate::reactor::ShardSet;
use crate::rpc::inbox::{Inbox, Origin};
use crate::rpc::memory::{ConnectionUsage, MemoryLimits, SparePlaces};
use crate::rpc::wire::{self, Hello};

/// For the replies to all of the process's clients.
static SPARE_PLACES: LazyLock<SparePlaces> = LazyLock::new(SparePlaces::new);

pub(super) async fn open(address: &str, builder: &Builder) -> io::Result<Arc<Connection>> {
    let shard_set = ShardSet::current(builder)?;
    let (limit, max_message_bytes) =
        (shard_set.settings.options.time_limit(), shard_set.settings.max_message_bytes);
    let stream = builder.connect(address).await?;
    let (span, handle) = (stream.info().span.clone(), stream.connection());
    let (reader, mut writer) = stream.into_split();
    let usage = ConnectionUsage::new(MemoryLimits::new(&shard_set.settings, SPARE_PLACES.clone())?);
    let mut inbox = Inbox::new(reader, Origin::Server, usage, max_message_bytes);
    writer.write_all(&Hello { max_calls: 0, max_message_bytes }.frame()).await?;
    let silent = || {
        io::Error::new(io::ErrorKind::TimedOut, format!("no RPC server answered within {limit:?}"))
    };
    let hello = crate::reactor::within(limit, inbox.hello()).await?.ok_or_else(silent)??;
    if hello.max_calls == 0 {
        return Err(wire::foreign());
    }
    inbox.max_calls = hello.max_calls;
    let agreed =
        Hello { max_message_bytes: max_message_bytes.min(hello.max_message_bytes), ..hello };
    let connection = Arc::new(Connection::new(writer, agreed, handle));
    tokio::spawn(Task::new(connection.clone(), inbox).run().instrument(span));
    Ok(connection)
}
