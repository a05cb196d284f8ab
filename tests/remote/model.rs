//! Any mix of requests has the effect that it would have on a plain array, one after another.

use fastrand::Rng;
use slipring_channel::Transport;
use slipring_channel::remote::{
    Grant, Local, Pool, Posting, Region, Request, Rights, Span, Ticket,
};
use slipring_channel::sim::Fault;

use crate::on_each_bed;
use crate::rig::{Bed, READ_WRITE, Rig, pattern};

const LEN: usize = 640 << 10;

on_each_bed!(any_mix_acts_like_a_byte_array);

#[derive(Debug)]
enum Expected {
    Nothing,
    Bytes(Vec<u8>),
    Previous(u64),
}

struct Model {
    random: Rng,
    array: Vec<u8>,
    grant: Grant,
    pools: [Pool; 2],
    /// Where the last range ended. The next often starts there, so that they can merge.
    cursor: usize,
}

impl Model {
    fn range(&mut self) -> (usize, usize) {
        let longest = [16, 16, 4096, 4096, 4096, 20_000, 20_000, 400_000][self.random.usize(..8)];
        let len = self.random.usize(..=longest);
        let start = match self.random.u8(..4) {
            0 => self.random.usize(..LEN),
            1 => self.cursor.saturating_sub(self.random.usize(..64)),
            _ => self.cursor,
        };
        let start = if start + len > LEN { 0 } else { start };
        self.cursor = start + len;
        (start, len)
    }

    fn region(&mut self, bytes: Vec<u8>) -> Region {
        let Some(mut region) =
            self.pools.get(self.random.usize(..3)).and_then(|pool| pool.take(bytes.len()))
        else {
            return bytes.into();
        };
        region.copy_from_slice(&bytes);
        region
    }

    fn next(&mut self) -> (Request, Expected) {
        if self.random.u8(..6) == 0 {
            return self.atomic();
        }
        let (mut spans, mut total) = (Vec::new(), 0);
        for _ in 0..[1, 1, 1, 5][self.random.usize(..4)] {
            let (start, len) = self.range();
            spans.push(Span { local: total, remote: start as u64, len });
            total += len;
        }
        let remote = |span: &Span| span.remote as usize..span.remote as usize + span.len;
        let bytes = pattern(self.random.u64(..), total);
        if self.random.bool() {
            let expected =
                spans.iter().flat_map(|span| &self.array[remote(span)]).copied().collect();
            return (
                Request::read_spans(self.grant, spans, self.region(bytes)),
                Expected::Bytes(expected),
            );
        }
        spans.iter().for_each(|span| {
            self.array[remote(span)].copy_from_slice(&bytes[span.local..][..span.len])
        });
        let region = self.region(bytes);
        let local = if self.random.bool() { Local::from(region.share()) } else { region.into() };
        (Request::write_spans(self.grant, spans, local), Expected::Nothing)
    }

    fn atomic(&mut self) -> (Request, Expected) {
        let (offset, value) = (self.cursor.saturating_sub(8) & !7, self.random.u64(..));
        let word: &mut [u8; 8] = self.array[offset..].first_chunk_mut().unwrap();
        let old = u64::from_ne_bytes(*word);
        let (request, new) = match self.random.u8(..3) {
            0 => (Request::fetch_add(self.grant, offset as u64, value), old.wrapping_add(value)),
            1 => (Request::compare_swap(self.grant, offset as u64, old, value), value),
            _ => (Request::compare_swap(self.grant, offset as u64, !old, value), old),
        };
        *word = new.to_ne_bytes();
        (request, Expected::Previous(old))
    }
}

/// Runs `count` random requests, with random settings, and calls `meanwhile` between them.
fn compare(
    rig: &mut Rig,
    seed: u64,
    count: usize,
    atomics: Rights,
    mut meanwhile: impl FnMut(&mut Rig, &mut Rng),
) {
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let pools = || [Pool::new(1 << 20).unwrap(), Pool::mappable(1 << 20).unwrap()];
    let home = pools()[random.usize(..2)].clone();
    let memory = (home.take(64), home.take(LEN).unwrap().share()).1;
    let grant = rig.grant(&memory, READ_WRITE | atomics);
    let posting = Posting::default()
        .merging(random.u8(..4) > 0)
        .chaining(random.u8(..4) > 0)
        .window_bytes(1 << random.u8(10..24))
        .register_bytes(1 << random.u8(14..21))
        .queue_pairs(random.usize(1..=5));
    rig.borrower.call(|context, channel| context.set_posting(channel, posting)).unwrap();

    let mut model =
        Model { random: random.fork(), array: vec![0; LEN], grant, pools: pools(), cursor: 0 };
    let mut pending = Vec::<(Ticket, Expected)>::new();
    for number in 1..=count {
        let (request, expected) = model.next();
        pending.push((rig.submit(request), expected));
        (0..random.u8(..32).saturating_sub(24)).for_each(|_| rig.step());
        meanwhile(rig, &mut random);
        for (ticket, expected) in pending.extract_if(.., |_| number % 40 == 0 || number == count) {
            let outcome = rig.wait(ticket).unwrap();
            match expected {
                Expected::Nothing => {}
                Expected::Bytes(bytes) => {
                    assert!(*outcome.region.unwrap() == bytes, "a read is wrong")
                }
                Expected::Previous(word) => assert_eq!(outcome.previous, word),
            }
        }
    }
    rig.revoke(grant, 100 * crate::rig::SECOND);
    assert!(*memory.try_into_region().unwrap() == model.array);
    assert_eq!((rig.borrower.stats().in_flight_bytes, rig.owner.stats().grants), (0, 0));
}

fn any_mix_acts_like_a_byte_array(bed: Bed) {
    let (first, seeds) = match bed {
        Bed::Sim(seed, _) => (seed << 8, 2),
        Bed::Real(Transport::Verbs) => (fastrand::u64(..) >> 1, 4),
        Bed::Real(_) => (fastrand::u64(..) >> 1, 40),
    };
    let mut rig = Rig::new(bed);
    for seed in first..first + seeds {
        compare(
            &mut rig,
            seed,
            120,
            if seed % 2 == 0 { Rights::ATOMIC } else { Rights::ADAPTER_ATOMIC },
            |_, _| {},
        );
    }
    rig.assert_channel_survives();
}

/// `SLIPRING_SEEDS`, such as `0..1000`, chooses others.
#[test]
fn any_mix_acts_like_a_byte_array_through_faults() {
    let seeds = std::env::var("SLIPRING_SEEDS").unwrap_or("0..8".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for (index, bed) in Bed::simulated(first.parse().unwrap()..end.parse().unwrap()).enumerate() {
        let mut rig = Rig::new(bed);
        let seed = rig.simulation.as_ref().unwrap().network().random() ^ index as u64;
        compare(&mut rig, seed, 160, Rights::ATOMIC, |rig, random| {
            let end = if random.bool() { &mut rig.owner } else { &mut rig.borrower };
            let process = end.process.clone().unwrap();
            // A fault strikes both of a host's adapters, or one.
            let adapters = random.choice([0..2, 0..1, 1..2]).unwrap();
            let inject =
                |fault| adapters.clone().for_each(|adapter| process.inject_on(adapter, fault));
            match random.u8(..120) {
                0 => inject(Fault::FailMidWrite),
                1 => inject(Fault::FailAfterDelivery),
                2 => inject(Fault::QueuePairsFatal),
                3 => inject(Fault::Hang),
                4 => inject(Fault::DeviceFatal),
                5 => inject(Fault::LinkDown),
                6..12 => process.inject(Fault::LinkUp),
                12..15 => end
                    .call(|context, channel| context.hold_on_tcp(channel, random.u8(..4) == 0))
                    .unwrap(),
                15 => rig.simulation.as_ref().unwrap().cut_socket(),
                16..19 => rig.run_for(crate::rig::SECOND / 2),
                _ => {}
            }
        });
    }
}
