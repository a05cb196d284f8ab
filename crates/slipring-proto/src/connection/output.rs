//! What a connection tells its user, and what it asks of whoever does its I/O.

use std::collections::VecDeque;

use crate::wire::frame::{Frame, Introduction};

bitflags::bitflags! {
    /// News for the user.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Events: u8 {
        /// The connection has come to work.
        const CONNECTED = 1;
        /// A message has arrived, or the end of them.
        const READABLE = 1 << 1;
        /// A send or a flush would have blocked, and now may not.
        const WRITABLE = 1 << 2;
        /// The peer has more of our messages.
        const ACKNOWLEDGED = 1 << 3;
        /// It now sends on another kind of lane.
        const MOVED = 1 << 4;
        /// It has ended.
        const CLOSED = 1 << 5;
    }
}

/// Something for the caller to do. Actions are to be done in order, and before the next input.
#[derive(Debug)]
pub enum Action {
    /// Write these control frames to the socket.
    Send(Vec<u8>),
    /// Connect to the peer again, and say this in the handshake.
    Redial(Introduction),
    /// Both ends have taken the socket for this connection.
    SocketOpened {
        /// It replaces one that broke, with which a wake-up may have been lost.
        resumed: bool,
    },
    /// Close the socket. Frames that were on their way are lost.
    CloseSocket {
        /// It broke, and no other is at hand.
        is_lost: bool,
    },
    /// Call [`check_socket`](super::Connection::check_socket) on the connection that owns the socket.
    CheckSocket,
    /// Have each queue pair find out whether the peer's adapter answers.
    ProbeQueuePairs,
    /// Give up every queue pair, since the peer is paused and only its kernel takes data.
    DropQueuePairs,
    /// The connection has come to work.
    Connected,
    /// It now sends on another kind of lane.
    Moved,
    /// Look for lanes that are stuck.
    Review {
        /// It has carried nothing since the last review, so give back its buffers.
        is_idle: bool,
    },
    /// It has ended. Its lanes stay until they are to be closed.
    Ended {
        /// The user had finished with messages that may now never arrive.
        lost_messages: bool,
    },
    /// Close every lane.
    CloseLanes {
        /// Both ends have said goodbye, so a queue pair can be used again.
        clean: bool,
        /// Data of the peer's could be in the middle of arriving.
        peer_may_be_sending: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Output {
    pub(super) events: Events,
    actions: VecDeque<Action>,
    /// Something may be ready to go on a lane.
    pub(super) wants_transmit: bool,
}

impl Output {
    pub(super) fn push(&mut self, action: Action) {
        self.actions.push_back(action);
        self.wants_transmit = true;
    }

    /// Queues a control frame. Frames that follow each other leave in one write.
    pub(super) fn send(&mut self, frame: Frame<'_>, tag: u8) {
        if !matches!(self.actions.back(), Some(Action::Send(_))) {
            self.push(Action::Send(Vec::new()));
        }
        if let Some(Action::Send(bytes)) = self.actions.back_mut() {
            frame.encode(tag, bytes);
        }
    }

    #[inline]
    pub(super) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    #[inline]
    pub(super) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
