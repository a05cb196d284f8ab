//! The behaviour that every provider must show, as tests.
//!
//! Give [`conformance_tests!`](crate::conformance_tests) a function that returns a connected
//! [`Pair`]. If the provider can add protection domains, also give
//! [`protection_domain_tests!`](crate::protection_domain_tests) a function that returns two providers that reach each
//! other, each with 256 completions, and with shared receives if it has those. The tests panic on failure.

pub mod domains;
mod pair;
pub mod protection;
pub mod queues;
pub mod transfers;

pub use pair::{connect, pattern};

pub use crate::loopback::{DEPTHS, End, Pair, contents};

/// Defines one `#[test]` for each test of protection domains, with any attributes given before `$open`.
#[macro_export]
macro_rules! protection_domain_tests {
    ($(#[$attribute:meta])* $open:path) => {
        $crate::protection_domain_tests!(@each [$(#[$attribute])*] $open,
            key_works_only_in_its_own_domain,
            buffer_of_another_domain_posts_nothing,
            shared_receives_serve_only_their_own_domain_or_are_refused,
            recycled_queue_pair_stays_in_its_domain,
            removal_frees_all_that_a_domain_had_and_spares_the_others,
            maker_and_queue_pair_that_outlive_their_domain_are_refused
        );
    };
    (@each $attributes:tt $open:path, $($name:ident),*) => {
        $($crate::protection_domain_tests!(@one $attributes $open, $name);)*
    };
    (@one [$(#[$attribute:meta])*] $open:path, $name:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $crate::conformance::domains::$name($open());
        }
    };
}

/// Defines one `#[test]` for each conformance test, with any attributes given before `$connect`.
#[macro_export]
macro_rules! conformance_tests {
    ($(#[$attribute:meta])* $connect:path) => {
        $crate::conformance_tests!(@each [$(#[$attribute])*] $connect,
            transfers::writes_and_reads_move_every_byte_both_ways,
            transfers::ranges_are_gathered_and_scattered_or_refused,
            transfers::sends_fill_receives_in_order,
            transfers::immediate_data_arrives_or_is_refused,
            transfers::atomics_return_the_old_value_or_are_refused,
            transfers::read_sees_an_earlier_write,
            transfers::fenced_write_waits_for_a_read,
            transfers::receive_covers_earlier_writes,
            transfers::empty_write_needs_no_key,
            protection::unknown_key_is_refused,
            protection::range_outside_the_region_is_refused,
            protection::missing_right_is_refused,
            protection::revoked_key_is_refused,
            protection::window_opens_a_range_until_it_is_unbound_or_is_refused,
            protection::misaligned_atomic_is_refused,
            protection::send_longer_than_its_receive_fails,
            protection::send_without_a_receive_fails,
            protection::bad_local_range_posts_nothing,
            queues::full_queue_pushes_back_and_recovers_without_signals,
            queues::failure_flushes_unsignaled_work_and_is_remembered,
            queues::region_in_flight_stays_registered,
            queues::closed_queue_reports_nothing_more,
            queues::work_for_a_closed_peer_fails,
            queues::armed_descriptor_wakes_for_a_message,
            queues::policy_allows_holds_and_denies,
            queues::shared_memory_is_seen_or_refused
        );
    };
    (@each $attributes:tt $connect:path, $($module:ident::$name:ident),*) => {
        $($crate::conformance_tests!(@one $attributes $connect, $module::$name);)*
    };
    (@one [$(#[$attribute:meta])*] $connect:path, $module:ident::$name:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $crate::conformance::$module::$name(&$connect);
        }
    };
}
