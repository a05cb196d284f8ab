//! Where a context keeps a channel.

use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;

use crate::channel::{ChannelState, SharedChannel};

#[derive(Debug)]
pub(super) enum Entry {
    /// Only the context's user reaches it, and takes no lock.
    Owned(Box<ChannelState>),
    /// Tasks on any thread use it too.
    Shared(SharedChannel),
}

/// A channel's state, locked if it is shared.
pub(super) enum StateRef<'a, T> {
    Owned(T),
    Shared(MutexGuard<'a, ChannelState>),
}

impl Entry {
    #[inline(always)]
    pub(super) fn state(&self) -> StateRef<'_, &ChannelState> {
        match self {
            Self::Owned(state) => StateRef::Owned(state),
            Self::Shared(channel) => StateRef::Shared(channel.state()),
        }
    }

    #[inline(always)]
    pub(super) fn state_mut(&mut self) -> StateRef<'_, &mut ChannelState> {
        match self {
            Self::Owned(state) => StateRef::Owned(state),
            Self::Shared(channel) => StateRef::Shared(channel.state()),
        }
    }
}

impl<T: Deref<Target = ChannelState>> Deref for StateRef<'_, T> {
    type Target = ChannelState;

    #[inline(always)]
    fn deref(&self) -> &ChannelState {
        match self {
            Self::Owned(state) => state,
            Self::Shared(state) => state,
        }
    }
}

impl DerefMut for StateRef<'_, &mut ChannelState> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut ChannelState {
        match self {
            Self::Owned(state) => state,
            Self::Shared(state) => state,
        }
    }
}
