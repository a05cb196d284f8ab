slotmap::new_key_type! {
    /// Names a channel of one [`Context`](crate::Context), until it is closed or released. It means
    /// nothing to another context.
    pub struct Channel;
}

pub(crate) type Throttle = slipring_proto::Throttle<Channel>;
pub(crate) type Throttles = slipring_proto::Throttles<Channel>;

/// News about a channel.
///
/// Each kind waits at most once for each channel. An event can be out of date when it is taken, so a
/// call that follows it may still give [`WouldBlock`](crate::Error::WouldBlock).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer has connected to one of our listeners.
    Accepted(Channel),
    /// Our [`connect`](crate::Context::connect) or [`admit`](crate::Context::admit) has succeeded.
    Connected(Channel),
    /// Messages have arrived, or the end of them. Read until there is nothing more.
    Readable(Channel),
    /// A send would have blocked, and now there may be room.
    Writable(Channel),
    /// [`acknowledged`](crate::Context::acknowledged) has grown, or the peer has the end of the stream.
    /// It comes only for channels that [ask for it](crate::Context::report_acknowledgements).
    Acknowledged(Channel),
    /// It now sends on another transport. [`status`](crate::Context::status) says which, and why.
    Moved(Channel),
    /// Something has happened to its [remote memory](crate::remote). [`News`](crate::remote::News) says what.
    Memory(Channel),
    /// It has ended, or could not be made. What had arrived can still be read. Then
    /// [`close`](crate::Context::close) or [`release`](crate::Context::release) it.
    Closed(Channel),
}

impl Event {
    /// The channel that it is about.
    pub fn channel(self) -> Channel {
        self.parts().0
    }

    /// Its channel, and a bit that stands for its kind.
    #[inline]
    pub(crate) fn parts(self) -> (Channel, u8) {
        match self {
            Self::Accepted(channel) | Self::Connected(channel) => (channel, 1),
            Self::Readable(channel) => (channel, 2),
            Self::Writable(channel) => (channel, 4),
            Self::Acknowledged(channel) => (channel, 8),
            Self::Moved(channel) => (channel, 16),
            Self::Closed(channel) => (channel, 32),
            Self::Memory(channel) => (channel, 64),
        }
    }
}
