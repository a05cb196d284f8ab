//! A list in shared memory of the channels that have news, beside a doorbell that several share.
//!
//! A sender adds its channel's tag, and sends a packet only if the reader of the log sleeps. So a busy context needs neither a
//! system call for each sleeping ring, nor a look at each of many rings. As in a lane, each end writes only its own memory: the
//! tags that it sends, and three words.

use slipring_fabric::{CACHE_LINE, Memory};
use slipring_ring_core::{BadPointer, ReceiveCore, SendCore, Shape, WakeRequests};

use super::ring_watch::NEWS_PER_POLL;

/// Names a channel at both ends.
pub(super) type Tag = [u8; 8];

/// The tags that this end has ever written.
const TAIL: usize = 0;
/// The tags that this end has read, as it last pushed that.
const HEAD: usize = CACHE_LINE;
/// This end's request to be woken. It is zero until this end has mapped the peer's log.
const WAKE_REQUEST: usize = CACHE_LINE + 8;
const TAGS: usize = 2 * CACHE_LINE;
pub(super) const LOG_BYTES: usize = 16 << 10;

const SLOTS: u64 = ((LOG_BYTES - TAGS) / size_of::<Tag>()) as u64;
const SHAPE: Shape = Shape { release_every: SLOTS / 4, ..Shape::new(SLOTS) };

fn offset_of(index: u64) -> usize {
    TAGS + index as usize * size_of::<Tag>()
}

/// Makes this end's halves of its memory and the peer's. The reader begins awake.
pub(super) fn open(ours: Memory, theirs: Memory) -> (LogWriter, LogReader) {
    let words =
        || Words { ours: ours.clone(), theirs: theirs.clone(), requests: WakeRequests::default() };
    let mut reader = LogReader { words: words(), core: ReceiveCore::new(SHAPE) };
    reader.wake();
    (LogWriter { words: words(), core: SendCore::new(SHAPE) }, reader)
}

#[derive(Debug)]
struct Words {
    ours: Memory,
    theirs: Memory,
    requests: WakeRequests,
}

#[derive(Debug)]
pub(super) struct LogWriter {
    words: Words,
    core: SendCore,
}

impl LogWriter {
    /// Adds `tag` if it can. Returns whether the peer will see it with no packet.
    pub(super) fn announce(&mut self, tag: Tag) -> bool {
        let Words { ours, theirs, requests } = &mut self.words;
        let peer_has_mapped = theirs.observe(WAKE_REQUEST) != 0;
        if !peer_has_mapped
            || self.core.set_head(theirs.observe(HEAD)).is_err()
            || self.core.find_room() == 0
        {
            return false;
        }
        ours.write(offset_of(self.core.index()), &tag);
        self.core.commit(1);
        ours.publish(TAIL, self.core.flush());
        !requests.answer(theirs.observe_after_publishing(WAKE_REQUEST))
    }

    /// Has the next tag ask for a packet again, since the last one could not be sent.
    pub(super) fn forget_answer(&mut self) {
        self.words.requests = WakeRequests::default();
    }
}

#[derive(Debug)]
pub(super) struct LogReader {
    words: Words,
    core: ReceiveCore,
}

impl LogReader {
    /// Gives `take` the tags that have been published, or at least some of them.
    #[inline]
    pub(super) fn read(&mut self, mut take: impl FnMut(Tag)) -> Result<(), BadPointer> {
        let Words { ours, theirs, .. } = &self.words;
        self.core.set_tail(theirs.observe(TAIL))?;
        for _ in 0..self.core.find_readable().min(NEWS_PER_POLL as u64) {
            take(theirs.observe(offset_of(self.core.index())).to_ne_bytes());
            if self.core.release(1) {
                ours.publish(HEAD, self.core.push());
            }
        }
        Ok(())
    }

    /// Asks the peer for a packet with its next tag. Returns `false` if there is one already.
    pub(super) fn sleep(&mut self) -> bool {
        let Words { ours, theirs, requests } = &mut self.words;
        ours.publish_then_observe(WAKE_REQUEST, requests.request(), theirs, TAIL)
            == self.core.head()
    }

    /// Tells the peer that it need send no packet.
    pub(super) fn wake(&mut self) {
        self.words.ours.publish(WAKE_REQUEST, self.words.requests.withdraw());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memories() -> [Memory; 2] {
        [(); 2].map(|()| Memory::new(LOG_BYTES).unwrap())
    }

    fn read_all(reader: &mut LogReader) -> Vec<u64> {
        let mut tags = Vec::new();
        (0..SLOTS).for_each(|_| reader.read(|tag| tags.push(u64::from_le_bytes(tag))).unwrap());
        tags
    }

    #[test]
    fn packet_is_needed_until_the_peer_reads_and_once_each_time_that_it_sleeps() {
        let [ours, theirs] = memories();
        let mut writer = open(ours.clone(), theirs.clone()).0;
        let mut announce = |tag: u64| writer.announce(tag.to_le_bytes());
        assert!(!announce(1));
        let mut reader = open(theirs, ours).1;
        assert!(announce(2) && !reader.sleep());
        assert_eq!(read_all(&mut reader), [2]);
        assert!(reader.sleep());
        assert_eq!([3, 4].map(&mut announce), [false, true]);
        assert_eq!(read_all(&mut reader), [3, 4]);
    }

    #[test]
    fn full_log_asks_for_packets_and_loses_no_tag() {
        let [ours, theirs] = memories();
        let (mut writer, mut reader) = (open(ours.clone(), theirs.clone()).0, open(theirs, ours).1);
        for _ in 0..5 {
            let written =
                Vec::from_iter((0_u64..).take_while(|tag| writer.announce(tag.to_le_bytes())));
            assert!(written.len() as u64 >= SLOTS / 2);
            assert_eq!(read_all(&mut reader), written);
        }
    }

    #[test]
    fn pointers_that_lie_are_refused() {
        let [ours, theirs] = memories();
        let (mut writer, mut reader) = open(ours, theirs.clone());
        [TAIL, HEAD, WAKE_REQUEST].into_iter().for_each(|word| theirs.publish(word, SLOTS + 2));
        assert!(reader.read(|_| unreachable!()).is_err() && !writer.announce([0; 8]));
    }
}
