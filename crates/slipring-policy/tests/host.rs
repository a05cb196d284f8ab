//! Accounts that follow a folder of rules, on a pretend clock.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use slipring_policy::{Account, Batch, Delay, Gate, Policy, Rule, Store, Verdict, traffic};

const BYTES: usize = 10_000;
const NOBODY: u32 = 65534;

fn set(store: &Store, change: impl FnOnce(&mut Rule)) {
    store.change(|rules| change(rules.entry("/".parse().unwrap()).or_default())).unwrap();
}

fn limited_store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::new(folder.path().join("a/b"));
    set(&store, |rule| rule.rate = Some("1MB/s".parse().unwrap()));
    (folder, store)
}

fn follower(store: &Store) -> Account {
    let account = Account::fixed(Rule::default());
    account.refresh(store);
    account
}

/// The one file of a budget that only this user has joined.
fn own_budget(store: &Store) -> PathBuf {
    let files = Vec::from_iter(fs::read_dir(store.folder().join("budgets")).unwrap());
    let [Ok(file)] = &files[..] else { panic!("{files:?}") };
    file.path()
}

/// The batches that each gate passes in ten seconds. It stops at 5,000.
fn race<const N: usize>(gates: &mut [Gate; N], clock: &mut Instant) -> [usize; N] {
    let (mut passed, mut times) = ([0; N], [*clock; N]);
    *clock += Duration::from_secs(10);
    while let Some(index) = (0..N)
        .filter(|&index| times[index] < *clock && passed[index] < 5000)
        .min_by_key(|&index| times[index])
    {
        match gates[index].admit(Batch::new(1, BYTES).at(times[index])) {
            Verdict::NotBefore(time) => times[index] = time,
            verdict => passed[index] += usize::from(verdict == Verdict::Allow),
        }
    }
    passed
}

#[track_caller]
fn assert_near<const N: usize>(passed: [usize; N], expected: [usize; N]) {
    assert!(
        passed.iter().zip(expected).all(|(got, want)| got.abs_diff(want) <= want / 25),
        "{passed:?}"
    );
}

#[test]
fn processes_share_a_budget_and_follow_its_changes() {
    let ((_folder, store), mut clock) = (limited_store(), Instant::now());
    let accounts = [follower(&store), follower(&store)];
    let mut gates = [0, 1, 1].map(|index| accounts[index].gate(None));
    assert_near(race(&mut gates, &mut clock), [500, 250, 250]);

    set(&store, |rule| rule.rate_per_process = Some("200kB/s".parse().unwrap()));
    accounts.iter().for_each(|account| account.refresh(&store));
    assert_near(race(&mut gates, &mut clock), [200, 100, 100]);

    store.clear().unwrap();
    accounts.iter().for_each(|account| account.refresh(&store));
    assert_eq!(race(&mut gates, &mut clock), [5000; 3]);
    assert_eq!(
        fs::read_dir(store.folder()).unwrap().count(),
        2,
        "only the rules and their lock stay"
    );
}

#[test]
fn a_budget_that_is_locked_emptied_or_full_of_nonsense_wedges_nobody() {
    let ((_folder, store), mut clock) = (limited_store(), Instant::now());
    let (mut gates, budget) = ([follower(&store).gate(None)], own_budget(&store));
    let stopped_holder = File::open(&budget).unwrap();
    stopped_holder.lock().unwrap();
    for nonsense in [&[][..], &[0xff; 8], &[1; 3]] {
        fs::write(&budget, nonsense).unwrap();
        assert_near(race(&mut gates, &mut clock), [1000]);
    }
}

#[test]
fn no_file_can_be_written_by_another_user() {
    let (_folder, store) = limited_store();
    let old_budget = store.folder().join("budget-7");
    fs::write(&old_budget, []).unwrap();
    set(&store, |_| {});
    follower(&store);
    assert!(!old_budget.exists());
    let mode = |path| fs::metadata(store.folder().join(path)).unwrap().mode() & 0o7777;
    let paths = ["rules.json".into(), "lock".into(), "budgets".into(), own_budget(&store)];
    assert_eq!(paths.map(mode), [0o644, 0o600, 0o1777, 0o644]);
}

#[test]
fn processes_share_a_budget_where_the_folder_takes_no_file() {
    let ((_folder, store), mut clock) = (limited_store(), Instant::now());
    fs::remove_dir(store.folder().join("budgets")).unwrap();
    let mut gates = [(); 2].map(|()| follower(&store).gate(None));
    let passed = race(&mut gates, &mut clock);
    store.clear().unwrap();
    assert_near(passed, [500, 500]);
}

/// It lives until it is waited for.
fn process_of_nobody() -> Child {
    Command::new("cat").uid(NOBODY).current_dir("/").stdin(Stdio::piped()).spawn().unwrap()
}

#[test]
#[ignore = "needs root"]
fn processes_of_different_users_are_limited_together() {
    let ((folder, store), mut member) = (limited_store(), process_of_nobody());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let roots = follower(&store);
    let roots_file = own_budget(&store);
    let as_nobody = || {
        rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(NOBODY)).unwrap();
        [follower(&store), follower(&store)]
    };
    let [first, second] = std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
    // That thread named this process, which is root's.
    let theirs = format!("{}{NOBODY}", roots_file.to_str().unwrap().strip_suffix('0').unwrap());
    let theirs = File::options().write(true).open(theirs).unwrap();
    theirs.write_all_at(&u64::from(member.id()).to_le_bytes(), 8).unwrap();
    roots.refresh(&store);

    let mut gates = [roots, first, second].map(|account| account.gate(None));
    assert_near(race(&mut gates, &mut Instant::now()), [333; 3]);
    member.wait().unwrap();
}

#[test]
#[ignore = "needs root"]
fn another_user_slows_a_group_only_from_within_and_cannot_stop_it() {
    let mut member = process_of_nobody();
    // The first process is not that user's.
    for (pid, expected) in [(std::process::id(), 200), (member.id(), 3)] {
        let ((_folder, store), start) = (limited_store(), Instant::now());
        let account = follower(&store);
        let mut theirs = own_budget(&store).into_os_string();
        theirs.push("-theirs");
        let file = File::create(theirs).unwrap();
        std::os::unix::fs::fchown(&file, Some(NOBODY), None).unwrap();
        file.set_permissions(fs::Permissions::from_mode(0o644)).unwrap();
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let in_five_seconds = (now.tv_sec as u64 + 5) * 1_000_000_000;
        file.write_all_at(&[in_five_seconds, pid.into()].map(u64::to_le_bytes).concat(), 0)
            .unwrap();
        account.refresh(&store);

        let (mut gate, mut clock, mut passed) = (account.gate(None), start, 0_usize);
        while clock < start + Duration::from_secs(2) {
            match gate.admit(Batch::new(1, BYTES).at(clock)) {
                Verdict::NotBefore(time) => clock = time,
                _ => passed += 1,
            }
        }
        assert!(passed.abs_diff(expected) <= 2, "{passed}");
    }
    member.wait().unwrap();
}

#[test]
fn rules_that_cannot_be_read_leave_the_last_ones_and_are_not_overwritten() {
    let (_folder, store) = limited_store();
    let (account, mut clock) = (follower(&store), Instant::now());
    for (text, complaint) in [("{", "EOF"), (r#"{"version":2,"other":1}"#, "format is 2")] {
        fs::write(store.folder().join("rules.json"), text).unwrap();
        account.refresh(&store);
        assert_near(race(&mut [account.gate(None)], &mut clock), [1000]);
        assert!(account.check().unwrap_err().to_string().contains(complaint));
        assert!(store.change(|_| {}).unwrap_err().to_string().contains(complaint));
    }
    store.clear().unwrap();
    assert!(store.rules().unwrap().is_empty());
}

#[test]
fn the_first_format_reads() {
    let folder = tempfile::tempdir().unwrap();
    let text = r#"{"version":1,"groups":{"/a":{"budget":7,"rate":4000000000,"rate_per_process":null,
        "delay":{"nanoseconds":4000},"allow":["10.0.0.0/8"],"deny":[]},"/b":{"budget":8,"delay":"auto"}}}"#;
    fs::write(folder.path().join("rules.json"), text).unwrap();
    let rules = Vec::from_iter(Store::new(folder.path()).rules().unwrap().into_values());
    assert_eq!((rules[0].rate, rules[0].delay), ("4Gbit".parse().ok(), Some(Delay::Fixed(4000))));
    assert_eq!(
        (&rules[0].allow, rules[1].delay),
        (&vec!["10.0.0.0/8".parse().unwrap()], Some(Delay::Adaptive))
    );
}

#[test]
fn a_denial_reaches_an_open_gate_and_an_empty_batch_never_waits() {
    let ((_folder, store), peer) = (limited_store(), IpAddr::from([10, 0, 0, 7]));
    let account = follower(&store);
    let mut gate = account.gate(peer);
    assert!(matches!(gate.admit(Batch::new(1, 1 << 30)), Verdict::NotBefore(_)));
    assert_eq!(gate.admit(Batch::new(1, 0)), Verdict::Allow);
    set(&store, |rule| rule.deny = vec!["10.0.0.0/24".parse().unwrap()]);
    account.refresh(&store);
    assert_eq!(gate.admit(Batch::new(0, 0)), Verdict::Deny);
}

#[test]
fn nobody_pays_for_the_batch_of_a_sender_that_has_gone() {
    let ((_folder, store), mut clock) = (limited_store(), Instant::now());
    let account = follower(&store);
    assert_ne!(account.gate(None).admit(Batch::new(1, 1 << 30).at(clock)), Verdict::Allow);
    assert_near(race(&mut [account.gate(None)], &mut clock), [1000]);
}

#[test]
fn each_batch_waits_its_delay_and_an_adaptive_one_only_for_queues() {
    let (micro, now) = (Duration::from_micros(1), Instant::now());
    let gate = |delay| {
        let mut rule = Rule::default();
        rule.delay = Some(delay);
        Account::fixed(rule).gate(None)
    };
    let ask = |gate: &mut Gate, after: u32| gate.admit(Batch::new(1, 64).at(now + after * micro));
    let mut fixed = gate(Delay::Fixed(4000));
    let [first, second] = [4, 8].map(|after| Verdict::NotBefore(now + after * micro));
    assert_eq!(
        [0, 3, 4, 4].map(|after| ask(&mut fixed, after)),
        [first, first, Verdict::Allow, second]
    );

    let (mut adaptive, mut clock) = (gate(Delay::Adaptive), now);
    // The delay after a thousand requests that each take this long.
    let mut after = |took: u32| {
        let delays = (0..1000).map(|_| {
            let offered = clock;
            while let Verdict::NotBefore(time) = adaptive.admit(Batch::new(1, 64).at(clock)) {
                clock = time;
            }
            let delay = clock - offered;
            adaptive.completed(clock, clock + took * micro);
            clock += took * micro;
            delay
        });
        delays.fold(Duration::MAX, |_, last| last)
    };
    assert_eq!(after(300), Duration::ZERO, "a long way is no queue");
    assert_eq!(after(90_000), 200 * micro);
    assert_eq!(after(300), Duration::ZERO);
}

#[test]
fn traffic_is_counted_by_thread_and_kept_when_one_ends() {
    let own =
        || traffic::read().into_iter().find(|process| process.pid == std::process::id()).unwrap();
    let count = move || {
        let mut gate = Account::fixed(Rule::default()).gate(None);
        [(3, 1 << 50), (0, 5), (0, 0)]
            .into_iter()
            .for_each(|(requests, bytes)| _ = gate.admit(Batch::new(requests, bytes)));
        own().threads.into_iter().find(|thread| thread.name == "counted").unwrap()
    };
    let thread =
        std::thread::Builder::new().name("counted".into()).spawn(count).unwrap().join().unwrap();
    assert_eq!((thread.bytes, thread.posts), ((1 << 50) + 5, 4));
    assert!(own().bytes > 1 << 50 && own().threads.iter().all(|other| other.tid != thread.tid));
}
