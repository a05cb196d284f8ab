//! The time to post one WRITE and poll its completion, under each policy.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use slipring_fabric::{Access, Domain, Memory, Op, Remote, Work};
use slipring_policy::{Account, Rule, Store};

use crate::instant::{Adapter, DEPTHS, queue};

const POSTS: u32 = 500_000;
const ROUNDS: usize = 41;

fn nanoseconds(account: Option<&Account>, len: usize) -> Result<f64> {
    let mut domain = Domain::new(Adapter::new(1024)?);
    domain.adopt(queue(), DEPTHS);
    account.into_iter().for_each(|account| domain.set_policy(account.gate(None)));
    let source = domain.register(Memory::new(len)?, Access::empty())?;
    let work = Work::new(Op::Write(Remote::default()), source.local(0, len)).signaled(0);
    let started = Instant::now();
    for _ in 0..POSTS {
        ensure!(domain.post(queue(), black_box(&[work]))? == 1, "the limit was reached");
        black_box(domain.poll()?);
    }
    Ok(started.elapsed().as_secs_f64() * 1e9 / f64::from(POSTS))
}

pub(crate) fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (store, [free, limited]) =
        (Store::new(folder.path()), [(); 2].map(|()| Account::fixed(Rule::default())));
    let mut rule = Rule::default();
    (rule.rate, rule.rate_per_process) = (Some("8Tbit".parse()?), Some("4Tbit".parse()?));
    let host = "/".parse()?;
    store.change(|rules| _ = rules.insert(host, rule))?;
    limited.refresh(&store);

    println!(
        "\n| A post and its poll, on an adapter that takes no time | No hook | No rule | Two unreached limits |\n|---|---|---|---|"
    );
    for len in [64, 4096] {
        let mut times = [(); 3].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            for (account, times) in [None, Some(&free), Some(&limited)].into_iter().zip(&mut times)
            {
                times.push(nanoseconds(account, len)?);
            }
        }
        let [bare, free, limited] = times.map(crate::median);
        println!("| {len} B | {bare:.1} ns | {:+.1} ns | {:+.1} ns |", free - bare, limited - bare);
    }
    Ok(())
}
