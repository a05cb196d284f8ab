//! The merge queue of one grant: what may start, and what can share a work request.
//!
//! Pieces start in order. One that overlaps a piece in flight waits for it, unless both only read. So all that
//! are in flight are independent: they can merge, take any path, and be repeated.

use std::collections::VecDeque;

use super::request::{Action, Piece};

/// Pieces that lie apart in one store of ours are gathered by the adapter, if they are this long on average. It fetches each by
/// itself, so shorter ones are cheaper to copy.
const GATHER_BYTES: usize = 2 << 10;
/// Other pieces that are not adjacent in our memory merge by a copy, if none is longer than this.
const COPY_BYTES: usize = 16 << 10;
/// And they come to at most this.
const COPIED_RUN_BYTES: usize = 128 << 10;

/// The bytes of the grant that a piece uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Access {
    start: u64,
    end: u64,
    writes: bool,
}

impl Access {
    fn of(piece: &Piece) -> Self {
        let (start, writes) = (piece.remote, piece.action != Action::Read);
        Self { start, end: start + piece.len as u64, writes }
    }
}

#[derive(Debug, Default)]
pub(super) struct MergeQueue {
    waiting: VecDeque<Piece>,
    /// Sorted by where they start.
    in_flight: VecDeque<Access>,
    /// None of those is longer.
    longest: u64,
}

impl MergeQueue {
    #[inline]
    pub(super) fn push(&mut self, piece: Piece) {
        self.waiting.push_back(piece);
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Piece> {
        self.waiting.front()
    }

    #[inline]
    pub(super) fn has_started(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Removes the front piece without starting it.
    #[inline]
    pub(super) fn skip(&mut self) -> Option<Piece> {
        self.waiting.pop_front()
    }

    /// Up to `longest` bytes of the front piece, if they may start.
    pub(super) fn next(&self, longest: usize) -> Option<Piece> {
        let front = self.waiting.front()?;
        let piece = Piece { len: front.len.min(longest), ..*front };
        if piece.action.is_notice() {
            return self.in_flight.is_empty().then_some(piece);
        }
        let Access { start, end, writes } = Access::of(&piece);
        let first = self
            .in_flight
            .partition_point(|other| other.start.saturating_add(self.longest) <= start);
        let mut near = self.in_flight.range(first..).take_while(|other| other.start < end);
        (!near.any(|other| other.end > start && (writes || other.writes))).then_some(piece)
    }

    /// Starts what [`next`](Self::next) has given. Returns whether that has cut the front piece in two.
    pub(super) fn start(&mut self, piece: &Piece) -> bool {
        let access = Access::of(piece);
        self.in_flight.insert(self.in_flight.partition_point(|other| *other < access), access);
        self.longest = self.longest.max(piece.len as u64);
        let Some(rest) = self.waiting.front_mut().filter(|front| front.len > piece.len) else {
            self.waiting.pop_front();
            return false;
        };
        (rest.remote, rest.local, rest.len) =
            (access.end, piece.local + piece.len, rest.len - piece.len);
        true
    }

    pub(super) fn finish(&mut self, piece: &Piece) {
        if let Ok(index) = self.in_flight.binary_search(&Access::of(piece)) {
            self.in_flight.remove(index);
        }
        if self.in_flight.is_empty() {
            self.longest = 0;
        }
    }

    /// Has a finished piece start again, before any that it may have held up.
    pub(super) fn repeat(&mut self, piece: Piece) {
        self.waiting.push_front(piece);
    }
}

/// What one work request can be.
#[derive(Debug, Clone, Copy)]
pub struct RunLimits {
    /// The length up to which pieces merge.
    pub bytes: usize,
    /// The ranges of our memory that it can name.
    pub ranges: usize,
}

/// Pieces that are adjacent in the peer's memory, for one work request.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    /// All of them as one. Its local side is that of the lowest.
    pub whole: Piece,
    /// How many there are.
    pub pieces: usize,
    /// An adapter can use them where they lie, as one range of our memory or as a few.
    pub in_place: bool,
    /// How many ranges that is, and where the last one ends, if they are all in one store.
    ranges: Option<(usize, usize)>,
    copyable: bool,
}

impl Run {
    fn new(piece: Piece) -> Self {
        Self {
            whole: piece,
            pieces: 1,
            in_place: true,
            ranges: Some((1, piece.in_store + piece.len)),
            copyable: piece.len <= COPY_BYTES && !piece.on_device,
        }
    }

    /// This and `other` as one, if they can be.
    fn join(self, other: Self, limits: RunLimits) -> Option<Self> {
        let (low, high) =
            if self.whole.remote < other.whole.remote { (self, other) } else { (other, self) };
        let (a, b, len) = (low.whole, high.whole, low.whole.len + high.whole.len);
        let adjacent = a.action == b.action
            && a.action.is_transfer()
            && Access::of(&a).end == b.remote
            && len <= limits.bytes;
        let ranges = low.ranges.zip(high.ranges).filter(|_| a.store == b.store);
        let ranges = ranges.map(|((below, low_end), (above, end))| {
            (below + above - usize::from(low_end == b.in_store), end)
        });
        let copyable = low.copyable && high.copyable;
        let (in_place, fits) = match ranges {
            Some((1, _)) => (true, true),
            Some((count, _)) if limits.ranges > 1 && len / count >= GATHER_BYTES => {
                (true, count <= limits.ranges)
            }
            _ => (false, copyable && len <= COPIED_RUN_BYTES),
        };
        (adjacent && fits).then_some(Self {
            whole: Piece { len, ..a },
            pieces: low.pieces + high.pieces,
            in_place,
            ranges,
            copyable,
        })
    }
}

/// Pieces that start together.
#[derive(Debug, Default)]
pub struct Batch {
    runs: Vec<Run>,
    /// Each with the index of its run.
    pieces: Vec<(usize, Piece)>,
    bytes: usize,
}

impl Batch {
    /// Empties it, and keeps its room.
    pub fn clear(&mut self) {
        self.runs.clear();
        self.pieces.clear();
        self.bytes = 0;
    }

    /// The length of all its pieces.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `piece` to a run that stays within `limits`, or else as one of at most `room` runs. Returns whether it could.
    pub fn add(&mut self, piece: Piece, limits: RunLimits, room: usize) -> bool {
        let mut runs = self.runs.iter().enumerate().rev();
        let index =
            match runs.find_map(|(index, run)| Some((index, run.join(Run::new(piece), limits)?))) {
                Some((index, joined)) => {
                    self.runs[index] = joined;
                    index
                }
                None if self.runs.len() < room => {
                    self.runs.push(Run::new(piece));
                    self.runs.len() - 1
                }
                None => return false,
            };
        self.pieces.push((index, piece));
        self.bytes += piece.len;
        true
    }

    /// Each run with its pieces.
    pub fn runs(&mut self) -> impl Iterator<Item = (Run, impl Iterator<Item = Piece> + Clone)> {
        self.pieces.sort_unstable_by_key(|(run, piece)| (*run, piece.remote));
        let groups = self.pieces.chunk_by(|a, b| a.0 == b.0);
        self.runs.iter().copied().zip(groups.map(|group| group.iter().map(|(_, piece)| *piece)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::Ticket;

    fn piece(action: Action, remote: u64, local: usize, len: usize) -> Piece {
        Piece {
            ticket: Ticket::default(),
            grant: 1,
            action,
            remote,
            len,
            store: 1,
            local,
            in_store: local,
            on_device: false,
        }
    }

    #[test]
    fn overlapping_pieces_wait_unless_both_read() {
        let (read, write) = (piece(Action::Read, 0, 0, 100), piece(Action::Write, 99, 0, 1));
        let mut queue = MergeQueue::default();
        [read, read, piece(Action::Write, 100, 0, 1), write]
            .into_iter()
            .for_each(|piece| queue.push(piece));
        for _ in 0..3 {
            queue.start(&queue.next(100).unwrap());
        }
        for _ in 0..2 {
            assert_eq!(queue.next(100), None);
            queue.finish(&read);
        }
        assert_eq!(queue.next(100), Some(write));
    }

    #[test]
    fn neighbours_merge_from_both_sides_and_long_ones_only_in_place() {
        let (mut batch, limits) = (Batch::default(), RunLimits { bytes: 1 << 20, ranges: 1 });
        for (action, remote, local, len) in [
            (Action::Write, 10, 500, 10),
            (Action::Read, 20, 510, 10),
            (Action::Write, 0, 900, 10),
            (Action::Write, 100_000, 0, 20_000),
            (Action::Write, 120_000, 20_000, 20_000),
            (Action::Write, 140_000, 0, 20_000),
        ] {
            assert!(batch.add(piece(action, remote, local, len), limits, 4));
        }
        assert!(!batch.add(piece(Action::Write, 50, 0, 1), limits, 4));
        let runs = batch
            .runs()
            .map(|(run, pieces)| (run.whole.remote, run.whole.len, run.in_place, pieces.count()));
        let expected = [
            (0, 20, false, 2),
            (20, 10, true, 1),
            (100_000, 40_000, true, 2),
            (140_000, 20_000, true, 1),
        ];
        assert_eq!(Vec::from_iter(runs), expected);
    }

    #[test]
    fn scattered_pages_are_gathered_a_few_at_a_time_and_scattered_words_are_copied() {
        let runs_of = |len: usize| {
            let (mut batch, limits) = (Batch::default(), RunLimits { bytes: 1 << 20, ranges: 4 });
            for index in 0..6 {
                assert!(batch.add(
                    piece(Action::Write, (index * len) as u64, 2 * index * len, len),
                    limits,
                    9
                ));
            }
            Vec::from_iter(batch.runs().map(|(run, _)| (run.pieces, run.in_place)))
        };
        assert_eq!(runs_of(4096), [(4, true), (2, true)]);
        assert_eq!(runs_of(8), [(6, false)]);
    }
}
