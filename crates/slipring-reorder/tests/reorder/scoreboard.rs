//! The scoreboard against ordered sets.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use slipring_reorder::Scoreboard;

use crate::first_number;

/// Numbers are given as a distance from the oldest.
#[derive(Debug, Clone)]
enum Step {
    Issue(u32),
    Confirm(u32),
    ConfirmBelow(u32),
    Lose(u32),
    LoseAll,
    NextLost,
}

fn step() -> impl Strategy<Value = Step> {
    let distance = || prop_oneof![3 => 0..4u32, 3 => 0..140u32, 1 => any::<u32>()];
    prop_oneof![
        3 => (1..100u32).prop_map(Step::Issue),
        8 => distance().prop_map(Step::Confirm),
        1 => distance().prop_map(Step::ConfirmBelow),
        4 => distance().prop_map(Step::Lose),
        1 => Just(Step::LoseAll),
        6 => Just(Step::NextLost),
    ]
}

proptest! {
    #[test]
    fn scoreboard_agrees_with_ordered_sets(
        first in first_number(),
        window in select(&[0, 1, 7, 64, 100, 128, 1024]),
        steps in vec(step(), 1..300),
    ) {
        let mut board = Scoreboard::new(first, window);
        let (mut outstanding, mut lost) = (BTreeSet::new(), BTreeSet::new());
        let (mut oldest, mut next) = (u64::from(first), u64::from(first));
        for step in steps {
            let at = |distance| oldest + u64::from(distance);
            match step {
                Step::Issue(count) => for _ in 0..count {
                    let fits = next < at(window);
                    prop_assert_eq!(board.issue(), fits.then_some(next as u32));
                    outstanding.extend(fits.then_some(next));
                    next += u64::from(fits);
                },
                Step::Confirm(distance) => {
                    board.confirm(at(distance) as u32);
                    outstanding.remove(&at(distance));
                }
                Step::ConfirmBelow(distance) => {
                    board.confirm_below(at(distance) as u32);
                    outstanding.retain(|&number| number >= at(distance) || at(distance) > next);
                }
                Step::Lose(distance) => {
                    board.lose(at(distance) as u32);
                    lost.insert(at(distance));
                }
                Step::LoseAll => {
                    board.lose_all();
                    lost.clone_from(&outstanding);
                }
                Step::NextLost => {
                    prop_assert_eq!(board.next_lost(), lost.pop_first().map(|wide| wide as u32));
                }
            }
            lost.retain(|number| outstanding.contains(number));
            oldest = outstanding.first().copied().unwrap_or(next);
            prop_assert_eq!((board.oldest(), board.span()), (oldest as u32, (next - oldest) as u32));
        }
    }
}

#[test]
fn number_confirmed_after_its_loss_is_not_sent_again() {
    let mut board = Scoreboard::new(0, 8);
    while board.issue().is_some() {}
    [5, 2, 6].into_iter().for_each(|number| board.lose(number));
    board.confirm(5);
    assert!(std::iter::from_fn(|| board.next_lost()).eq([2, 6]));
}
