//! A borrower that has been made to believe in more than it was granted, so that only the owner's side checks.

use std::time::{Duration, Instant};

use crate::remote::{Failed, Grant, Outcome, Refusal, Region, Request, Rights};
use crate::sim::{Profile, Simulation};
use crate::{Channel, Config, Context, Error, Transport};

struct Pair {
    owner: Context,
    borrower: Context,
    simulation: Option<Simulation>,
}

impl Pair {
    fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            if let Some(value) = found(self) {
                return value;
            }
            assert!(Instant::now() < deadline, "stalled");
            match &self.simulation {
                Some(simulation) if !simulation.step() => {
                    simulation.advance(Duration::from_micros(100))
                }
                _ => std::thread::yield_now(),
            }
        }
    }

    /// Returns the borrower's channel and the owner's.
    fn connect(&mut self) -> (Channel, Channel) {
        let near = self.borrower.connect(self.owner.listen("127.0.0.1:0").unwrap()).unwrap();
        let far = self.until(|pair| pair.borrower.poll().and(pair.owner.poll()).unwrap()).channel();
        self.until(|pair| {
            pair.owner.poll().and(pair.borrower.poll()).unwrap();
            pair.borrower.status(near).unwrap().transport
        });
        (near, far)
    }

    fn run(&mut self, channel: Channel, request: Request) -> Result<Outcome, Failed> {
        let ticket = self.borrower.submit(channel, request)?;
        self.until(|pair| {
            pair.owner.poll().and(pair.borrower.poll()).unwrap();
            Some(pair.borrower.try_complete(channel, ticket)).filter(|result| {
                !result.as_ref().is_err_and(|failed| matches!(failed.error(), Error::WouldBlock))
            })
        })
    }
}

fn faulty_borrower_touches_nothing(mut pair: Pair) {
    let (near, far) = pair.connect();
    type Fault = fn(Grant) -> Request;
    let faults: [(Rights, u64, Fault, Refusal); 6] = [
        (Rights::READ, 0, |grant| Request::write(grant, 0, vec![1; 8]), Refusal::Forbidden),
        (Rights::READ, 0, |grant| Request::fetch_add(grant, 0, 1), Refusal::Forbidden),
        (Rights::WRITE, 0, |grant| Request::read(grant, 0, vec![1; 8]), Refusal::Forbidden),
        (Rights::WRITE, 0, |grant| Request::write(grant, 4092, vec![1; 8]), Refusal::OutOfRange),
        (
            Rights::WRITE,
            0,
            |grant| Request::write(grant, u64::MAX - 8, vec![1; 8]),
            Refusal::OutOfRange,
        ),
        (Rights::WRITE, 1000, |grant| Request::write(grant, 0, vec![1; 8]), Refusal::Revoked),
    ];
    for (rights, shift, fault, expected) in faults {
        // Its neighbours lie in the same registration, unless the grant is meant to cover that.
        let memory =
            Region::new(if expected == Refusal::OutOfRange { 8192 } else { 4096 }).unwrap().share();
        let grant = pair.owner.grant(far, &memory.slice(..4096), rights).unwrap();
        let honest = if rights == Rights::READ { Request::read } else { Request::write };
        pair.run(near, honest(grant, 0, vec![0])).unwrap();

        let mut bytes = grant.to_bytes();
        bytes[8..16].copy_from_slice(&(grant.id() + shift).to_le_bytes());
        // Its length and its rights.
        bytes[16..].fill(u8::MAX);
        let forged = Grant::from_bytes(bytes);
        let borrower = pair.borrower.remote_memory(near).0.borrower();
        borrower.grants.forge(grant, forged);
        let keys = borrower.grants.keys(forged.id()).unwrap();
        keys.is_final = true;
        for key in keys.keys.iter_mut().flatten() {
            key.atomics = true;
            key.rkey += (shift as u32) << 8;
        }

        let refusal = pair.run(near, fault(forged)).unwrap_err().refusal();
        assert!(
            refusal == Some(expected) || refusal == Some(Refusal::OutcomeUnknown),
            "{refusal:?}"
        );
        assert!(memory.view().chunks::<u8>().all(|byte| byte == 0));
        // The next one must meet the adapter's checks too.
        let queue_pairs = if pair.borrower.usage().queue_pairs > 0 { 4 } else { 0 };
        pair.until(|pair| {
            pair.owner.poll().and(pair.borrower.poll()).unwrap();
            (pair.borrower.remote_stats(near).unwrap().queue_pairs == queue_pairs).then_some(())
        });
    }
    assert_eq!(pair.owner.status(far).unwrap().moves, 0);
}

fn real(transport: Transport) -> Pair {
    let config = Config::from_env()
        .unwrap()
        .options(|options| options.transport(transport).connect_timeout(Duration::from_secs(60)));
    let [owner, borrower] = [(); 2].map(|()| Context::with(&config).unwrap());
    Pair { owner, borrower, simulation: None }
}

#[test]
fn owner_refuses_a_faulty_borrower() {
    faulty_borrower_touches_nothing(real(Transport::Shm));
    faulty_borrower_touches_nothing(real(Transport::Tcp));
}

#[test]
fn simulated_adapter_refuses_a_faulty_borrower() {
    for profile in [Profile::roce(), Profile::iwarp()] {
        let simulation = Simulation::new(1);
        let [owner, borrower] = [(); 2].map(|()| {
            simulation.process(Some(profile.clone())).context(&Config::default()).unwrap()
        });
        faulty_borrower_touches_nothing(Pair { owner, borrower, simulation: Some(simulation) });
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn adapter_refuses_a_faulty_borrower() {
    faulty_borrower_touches_nothing(real(Transport::Verbs));
}
