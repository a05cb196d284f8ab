//! The Unix sockets beside shared memory. They wake a sleeping peer, carry the files of its rings and show its death.
//!
//! Each handshake leaves one. Once a channel has lasted, a client that has another to the same context of the same peer moves the
//! channel there, and the server then closes the first. So a channel needs no descriptor but its TCP socket. One that ends sooner
//! leaves its doorbell to the next, with its memory. One that several share has a [log](super::wake_log) beside it.
//!
//! Nothing depends on them alone. Without one, a channel wakes its peer over TCP and keeps the rings that it has.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use slipring_fabric::{Error, Memory, Placement, Result, lock};
use slipring_soft::shm::Socket;
use slotmap::{SecondaryMap, SlotMap};

use super::poller::{DoorbellId, EventSource, Poller};
use super::wake_log::{self, LOG_BYTES, LogReader, LogWriter, Tag};
use crate::event::Channel;
use crate::operator::Warnings;

/// The kinds of packet. From the third on they carry a file: one of each [`FileKind`] in turn, and then a log.
const WAKE: u8 = 0;
const JOIN: u8 = 1;
const FIRST_FILE: u8 = 2;
const LOG: u8 = 5;
/// A kind, and the tag of a channel.
const PACKET_BYTES: usize = 9;

/// Files kept of each kind for a channel. More are closed, so a peer cannot use up our descriptors.
const MAX_FILES: usize = 2;
/// Packets that one read takes.
const PACKETS_PER_READ: usize = 64;
/// Together these reads take more than a socket's buffer holds.
const ALL_READS: usize = 4096;
/// With more than this many in its context, a new channel moves at once.
const MANY_DOORBELLS: usize = 16;
/// While descriptors are short, a context keeps this many doorbells.
const LEAST_DOORBELLS: usize = 2;

/// What a file is for. Those of one kind are taken in the order in which they were passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileKind {
    Ring,
    CompanionRing,
    RemoteMemory,
}

/// What the channels that send on one doorbell share.
#[derive(Debug)]
struct Bell {
    socket: Socket,
    log: OnceLock<Mutex<LogWriter>>,
}

/// How far a doorbell has come in getting a log.
#[derive(Debug)]
enum Log {
    Absent,
    /// The peer has been passed our memory.
    Offered(Memory),
    Open(LogReader),
    /// A limit has denied it, so packets must do.
    Denied,
}

#[derive(Debug)]
struct Entry {
    bell: Arc<Bell>,
    log: Log,
    pairing: u128,
    /// At a client, the server's context, if further channels to that may use it.
    shared_with: Option<u64>,
    users: BTreeSet<Channel>,
}

#[derive(Debug)]
struct User {
    pairing: u128,
    tag: Tag,
    /// It sends on the last. A client that has moved also keeps its first, until the server has closed that.
    doorbells: Vec<DoorbellId>,
    files: [VecDeque<OwnedFd>; 3],
    /// The one on which it sent has been closed, perhaps with its last ring unread.
    must_ring_again: bool,
    /// Its handshake's doorbell, while that can still become a spare.
    reusable: Option<DoorbellId>,
    /// At a client that has yet to choose its doorbell, the server's context.
    servers_context: Option<u64>,
}

/// One channel's way to send on a doorbell, which needs no context's lock. The channel is woken when it should ask for a new one.
#[derive(Debug)]
pub(crate) struct Doorbell {
    bell: Weak<Bell>,
    tag: Tag,
}

impl Doorbell {
    fn send(&self, kind: u8, file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        self.bell.upgrade().ok_or(Errno::NOTCONN)?.socket.send(&packet(kind, self.tag), file)
    }

    /// Tells the peer that the channel has news. Returns whether it could.
    pub(crate) fn ring(&self) -> bool {
        let Some(bell) = self.bell.upgrade() else { return false };
        let has_rung = bell.log.get().is_some_and(|log| lock(log).announce(self.tag))
            || bell.socket.send(&packet(WAKE, self.tag), None).is_ok();
        if let Some(log) = bell.log.get().filter(|_| !has_rung) {
            lock(log).forget_answer();
        }
        has_rung
    }

    /// Gives the peer a file, if there is a `doorbell`.
    pub(crate) fn pass_file(
        doorbell: Option<&Self>,
        kind: FileKind,
        file: BorrowedFd<'_>,
    ) -> Result<()> {
        let sent = doorbell.map_or(Err(Errno::NOTCONN), |doorbell| {
            doorbell.send(FIRST_FILE + kind as u8, Some(file))
        });
        sent.map_err(|e| Error::os("pass shared memory to the peer", e))
    }
}

/// A context's doorbells. A companion uses its principal's.
#[derive(Debug)]
pub(crate) struct Doorbells {
    poller: Poller,
    doorbells: SlotMap<DoorbellId, Entry>,
    by_pairing: BTreeMap<u128, BTreeSet<DoorbellId>>,
    users: SecondaryMap<Channel, User>,
    by_tag: BTreeMap<(u128, Tag), Channel>,
    /// Channels that have been woken, or have lost their doorbell.
    rung: VecDeque<Channel>,
    /// Channels whose clients have moved them to the doorbell that is being read.
    joining: Vec<Channel>,
    /// Those whose logs must be polled, since their peers send no packets.
    awake_logs: Vec<DoorbellId>,
    /// As the latest doorbell has shown.
    descriptors_are_short: bool,
}

impl Doorbells {
    pub(crate) fn new(poller: Poller) -> Self {
        let (doorbells, by_pairing, users, by_tag, rung, awake_logs) = Default::default();
        Self {
            poller,
            doorbells,
            by_pairing,
            users,
            by_tag,
            rung,
            awake_logs,
            joining: Vec::new(),
            descriptors_are_short: false,
        }
    }

    /// Gives a new channel the socket from its handshake.
    pub(crate) fn add(
        &mut self,
        channel: Channel,
        (pairing, tag): (u128, Tag),
        socket: Socket,
    ) -> crate::error::Result<()> {
        self.descriptors_are_short = descriptors_are_short(socket.as_fd());
        if self.descriptors_are_short {
            // Free two descriptors: for this doorbell, and for its channel's TCP socket.
            self.close_least_used();
            self.close_least_used();
        }
        let id = self.doorbells.insert(Entry {
            bell: Arc::new(Bell { socket, log: OnceLock::new() }),
            log: Log::Absent,
            pairing,
            shared_with: None,
            users: BTreeSet::new(),
        });
        self.by_pairing.entry(pairing).or_default().insert(id);
        self.users.insert(
            channel,
            User {
                pairing,
                tag,
                doorbells: Vec::new(),
                files: Default::default(),
                must_ring_again: false,
                reusable: Some(id),
                servers_context: None,
            },
        );
        self.by_tag.insert((pairing, tag), channel);
        self.attach(channel, id);
        self.poller.watch(&self.doorbells[id].bell.socket, EventSource::Doorbell(id))
    }

    /// Closes the one that serves the fewest channels, so that connections can have its descriptor.
    fn close_least_used(&mut self) {
        static WARNINGS: Warnings = Warnings::new();
        let least_used = self.doorbells.iter().min_by_key(|(_, doorbell)| doorbell.users.len());
        if let Some((id, _)) = least_used.filter(|_| self.doorbells.len() > LEAST_DOORBELLS) {
            self.close(id);
            if let Some(suppressed) = WARNINGS.admit() {
                tracing::warn!(
                    suppressed,
                    "descriptors are short, so some shared memory is slower; raise `ulimit -n`"
                );
            }
        }
    }

    /// Notes which context has taken a client's new channel.
    pub(crate) fn note_servers_context(&mut self, channel: Channel, context: u64) {
        // A channel that has resumed has been through this before.
        if let Some(user) = self.users.get_mut(channel).filter(|user| user.reusable.is_some()) {
            user.servers_context = Some(context);
        }
    }

    /// Whether new channels should not keep their own.
    pub(crate) fn are_many(&self) -> bool {
        self.doorbells.len() > MANY_DOORBELLS || self.descriptors_are_short
    }

    /// Moves a client's channel to a doorbell that it has at the server's context, or else offers its own to others. It does so once.
    pub(crate) fn share(&mut self, channel: Channel) {
        let Some(user) = self.users.get_mut(channel) else { return };
        let Some(context) = user.servers_context.take() else { return };
        user.reusable = None;
        let (own, join) = (user.doorbells.first().copied(), packet(JOIN, user.tag));
        let mut others = self.by_pairing.get(&user.pairing).into_iter().flatten().copied();
        let joined = others.find(|&id| {
            let doorbell = &self.doorbells[id];
            doorbell.shared_with == Some(context) && doorbell.bell.socket.send(&join, None).is_ok()
        });
        match (joined, own) {
            (Some(id), _) => {
                self.attach(channel, id);
                // It must learn of its new doorbell, and so must its companion.
                self.rung.push_back(channel);
            }
            // A join on its own doorbell tells the server that others will use it.
            (None, Some(own)) if self.doorbells[own].bell.socket.send(&join, None).is_ok() => {
                self.doorbells[own].shared_with = Some(context);
            }
            (None, _) => {}
        }
    }

    fn attach(&mut self, channel: Channel, id: DoorbellId) {
        self.doorbells[id].users.insert(channel);
        self.users[channel].doorbells.push(id);
    }

    /// Takes a channel off its doorbells, and closes those that no other uses.
    fn detach(&mut self, channel: Channel) {
        for id in std::mem::take(&mut self.users[channel].doorbells) {
            self.doorbells[id].users.remove(&channel);
            if self.doorbells[id].users.is_empty() {
                self.close(id);
            }
        }
    }

    /// Returns its socket.
    fn close(&mut self, id: DoorbellId) -> Option<Socket> {
        let Entry { bell, pairing, users, .. } = self.doorbells.remove(id)?;
        self.poller.unwatch(&bell.socket);
        self.awake_logs.retain(|&other| other != id);
        let of_peer = self.by_pairing.entry(pairing).or_default();
        of_peer.remove(&id);
        if of_peer.is_empty() {
            self.by_pairing.remove(&pairing);
        }
        for channel in users {
            let user = &mut self.users[channel];
            user.must_ring_again |= user.doorbells.last() == Some(&id);
            user.doorbells.retain(|&other| other != id);
            self.rung.push_back(channel);
        }
        Arc::into_inner(bell).map(|bell| bell.socket)
    }

    /// Takes the doorbell of a channel that both ends have closed, if that can serve another.
    pub(crate) fn take_reusable(&mut self, channel: Channel) -> Option<Socket> {
        let id = self.users.get(channel)?.reusable.filter(|_| !self.descriptors_are_short)?;
        // A client that has offered it to other channels has said so before its goodbye.
        let is_own = self.read(id)
            && self.users[channel].reusable.is_some()
            && self.doorbells.get(id)?.users.len() == 1;
        is_own.then(|| self.close(id))?
    }

    /// Forgets a channel that has ended.
    pub(crate) fn remove(&mut self, channel: Channel) {
        if let Some(user) = self.users.get(channel) {
            self.by_tag.remove(&(user.pairing, user.tag));
            self.detach(channel);
            self.users.remove(channel);
        }
    }

    /// The one on which a channel sends now.
    pub(crate) fn of(&self, channel: Channel) -> Option<Doorbell> {
        let user = self.users.get(channel)?;
        Some(Doorbell {
            bell: Arc::downgrade(&self.doorbells[*user.doorbells.last()?].bell),
            tag: user.tag,
        })
    }

    /// Whether a channel has one.
    pub(crate) fn serves(&self, channel: Channel) -> bool {
        self.users.get(channel).is_some_and(|user| !user.doorbells.is_empty())
    }

    /// Whether a wake-up that this channel sent may have been lost since the last call.
    pub(crate) fn take_lost_wakeup(&mut self, channel: Channel) -> bool {
        self.users.get_mut(channel).is_some_and(|user| std::mem::take(&mut user.must_ring_again))
    }

    /// The next file of a kind, which the peer must already have passed.
    pub(crate) fn take_file(&mut self, channel: Channel, kind: FileKind) -> Result<OwnedFd> {
        let missing = || {
            Error::Unavailable(
                "the peer's shared memory did not arrive; check the limit on open files".into(),
            )
        };
        let user = self.users.get(channel).ok_or_else(missing)?;
        // A client may have moved the channel to any of its doorbells.
        let of_peer = self.by_pairing.get(&user.pairing).into_iter().flatten();
        for id in Vec::from_iter(user.doorbells.iter().chain(of_peer).copied()) {
            for _ in 0..ALL_READS {
                if !self.users[channel].files[kind as usize].is_empty() || self.read(id) {
                    break;
                }
            }
        }
        self.users[channel].files[kind as usize].pop_front().ok_or_else(missing)
    }

    /// Reads some of a doorbell's packets. Returns whether it has been emptied.
    pub(crate) fn read(&mut self, id: DoorbellId) -> bool {
        let is_empty = self.read_packets(id);
        for channel in std::mem::take(&mut self.joining) {
            // The client may have passed files on the one that it leaves.
            for old in self.users[channel].doorbells.clone() {
                (0..PACKETS_PER_READ).any(|_| self.read_packets(old));
            }
            if self.doorbells.get(id).is_some_and(|doorbell| !doorbell.users.contains(&channel)) {
                self.detach(channel);
                self.attach(channel, id);
                self.offer_log(id);
                // It must learn of its new doorbell.
                self.rung.push_back(channel);
            }
        }
        self.joining.clear();
        is_empty
    }

    fn read_packets(&mut self, id: DoorbellId) -> bool {
        let mut space = [[0; PACKET_BYTES]; PACKETS_PER_READ];
        let Some(doorbell) = self.doorbells.get(id) else { return true };
        let (count, mut file) = match doorbell.bell.socket.receive(space.as_flattened_mut()) {
            Ok((len, file)) if len % PACKET_BYTES == 0 => (len / PACKET_BYTES, file),
            Err(Errno::AGAIN | Errno::INTR) => return true,
            _ => {
                self.close(id);
                return true;
            }
        };
        self.wake_log(id);
        // A file ends a read even if we had no descriptor for it.
        let is_empty = count < PACKETS_PER_READ && space[count - 1][0] < FIRST_FILE;
        for (index, &packet) in space[..count].iter().enumerate() {
            self.handle_packet(id, packet, file.take_if(|_| index + 1 == count));
        }
        is_empty
    }

    fn handle_packet(&mut self, id: DoorbellId, packet: [u8; PACKET_BYTES], file: Option<OwnedFd>) {
        let ([kind, tag @ ..], Some(doorbell)) = (packet, self.doorbells.get(id)) else { return };
        if kind == LOG {
            return self.open_log(id, file);
        }
        // Its channel may have ended.
        let Some(&channel) = self.by_tag.get(&(doorbell.pairing, tag)) else { return };
        match kind {
            WAKE => self.rung.push_back(channel),
            JOIN if doorbell.users.contains(&channel) => self.users[channel].reusable = None,
            JOIN => self.joining.push(channel),
            _ => {
                let kept = self.users[channel].files.get_mut(usize::from(kind - FIRST_FILE));
                if let Some(kept) = kept.filter(|kept| kept.len() < MAX_FILES) {
                    kept.extend(file);
                }
            }
        }
    }

    /// Counts a channel as woken, as its peer has done over TCP in place of a packet.
    pub(crate) fn note_rung(&mut self, channel: Channel) {
        self.rung.push_back(channel);
        for id in self.users.get(channel).map(|user| user.doorbells.clone()).unwrap_or_default() {
            self.wake_log(id);
        }
    }

    #[inline]
    pub(crate) fn have_rung(&self) -> bool {
        !self.rung.is_empty()
    }

    pub(crate) fn next_rung(&mut self) -> Option<Channel> {
        self.rung.pop_front()
    }
}

/// The logs.
impl Doorbells {
    /// Passes the peer our memory for a log, unless that has been tried.
    fn offer_log(&mut self, id: DoorbellId) {
        if let Some(Entry { bell, log: log @ Log::Absent, .. }) = self.doorbells.get_mut(id) {
            let made = Memory::shared(LOG_BYTES, Placement::default()).ok();
            let passed = made.filter(|(_, file)| {
                bell.socket.send(&packet(LOG, Tag::default()), Some(file.as_fd())).is_ok()
            });
            *log = passed.map_or(Log::Denied, |(memory, _)| Log::Offered(memory));
        }
    }

    /// Takes the peer's memory for a log.
    fn open_log(&mut self, id: DoorbellId, file: Option<OwnedFd>) {
        self.offer_log(id);
        let entry = &mut self.doorbells[id];
        let Log::Offered(ours) = &entry.log else { return };
        entry.log = match file.and_then(|file| Memory::attach(file, LOG_BYTES).ok()) {
            Some(theirs) => {
                let (writer, reader) = wake_log::open(ours.clone(), theirs);
                entry.bell.log.get_or_init(|| writer.into());
                self.awake_logs.push(id);
                Log::Open(reader)
            }
            None => Log::Denied,
        };
    }

    fn wake_log(&mut self, id: DoorbellId) {
        if let Log::Open(reader) = &mut self.doorbells[id].log
            && !self.awake_logs.contains(&id)
        {
            reader.wake();
            self.awake_logs.push(id);
        }
    }

    /// Whether a peer could add to a log, and wake nobody.
    #[inline]
    pub(crate) fn logs_are_awake(&self) -> bool {
        !self.awake_logs.is_empty()
    }

    /// Counts the channels that are named in the logs as woken.
    pub(crate) fn read_logs(&mut self) {
        let spoilt = self.awake_logs.iter().copied().find(|&id| {
            let Entry { log: Log::Open(reader), pairing, .. } = &mut self.doorbells[id] else {
                return false;
            };
            reader.read(|tag| self.rung.extend(self.by_tag.get(&(*pairing, tag)))).is_err()
        });
        spoilt.map(|id| self.close(id));
    }

    /// Has each log ask for a packet. One that has news stays awake.
    pub(crate) fn put_logs_to_sleep(&mut self) {
        self.awake_logs.retain(|&id| match &mut self.doorbells[id].log {
            Log::Open(reader) => !reader.sleep(),
            _ => false,
        });
    }
}

fn packet(kind: u8, tag: Tag) -> [u8; PACKET_BYTES] {
    let mut bytes = [kind; PACKET_BYTES];
    bytes[1..].copy_from_slice(&tag);
    bytes
}

/// Whether the process has used three quarters of its descriptors. A `new` one has the lowest number that was free.
fn descriptors_are_short(new: BorrowedFd<'_>) -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|limit| new.as_raw_fd() as u64 >= limit / 4 * 3)
}

#[cfg(test)]
mod tests {
    use slipring_soft::shm::{Admit, Invitation, Rendezvous};

    use super::*;

    /// Gives a server a channel with the tag `[number; 8]`. Returns that, and the client's socket.
    fn connect(server: &mut Doorbells, number: u8) -> (Channel, Socket) {
        let invitation = Invitation(slipring_link::random().unwrap());
        let (rendezvous, ours) =
            (Rendezvous::open(invitation).unwrap(), invitation.dial(Admit::SameUser).unwrap());
        let [theirs, ours] = [rendezvous.accept(Admit::SameUser).unwrap(), ours]
            .map(|half| half.finish().unwrap().into_parts().0);
        let channel = slotmap::KeyData::from_ffi(1 << 32 | u64::from(number)).into();
        server.add(channel, (1, [number; 8]), ours).unwrap();
        (channel, theirs)
    }

    fn id_of(server: &Doorbells, channel: Channel) -> DoorbellId {
        server.users[channel].doorbells[0]
    }

    #[test]
    fn files_that_were_passed_before_a_join_are_kept() {
        let mut server = Doorbells::new(Poller::new().unwrap());
        let ((first, shared), (second, own)) = (connect(&mut server, 1), connect(&mut server, 2));
        for kind in [FileKind::Ring, FileKind::CompanionRing] {
            own.send(&packet(FIRST_FILE + kind as u8, [2; 8]), Some(own.as_fd())).unwrap();
        }
        shared.send(&packet(JOIN, [2; 8]), None).unwrap();
        assert!(server.read(id_of(&server, first)));
        assert_eq!((id_of(&server, second), server.doorbells.len()), (id_of(&server, first), 1));
        assert!(
            [FileKind::Ring, FileKind::CompanionRing]
                .iter()
                .all(|&kind| server.take_file(second, kind).is_ok())
        );
    }

    #[test]
    fn doorbell_is_not_taken_for_empty_behind_a_file_that_was_dropped() {
        let mut server = Doorbells::new(Poller::new().unwrap());
        let (channel, client) = connect(&mut server, 1);
        client.send(&packet(FIRST_FILE, [1; 8]), None).unwrap();
        assert!(!server.read(id_of(&server, channel)));
    }

    #[test]
    fn doorbell_that_a_client_has_offered_to_others_is_no_spare() {
        let mut server = Doorbells::new(Poller::new().unwrap());
        let ((kept, _client), (offered, client)) =
            (connect(&mut server, 1), connect(&mut server, 2));
        client.send(&packet(JOIN, [2; 8]), None).unwrap();
        assert!(server.take_reusable(kept).is_some() && server.take_reusable(offered).is_none());
    }
}
