//! Names with types.

use std::fmt;
use std::marker::PhantomData;

macro_rules! method_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<Q, R>(&'static str, PhantomData<fn(Q) -> R>);

        impl<Q, R> $name<Q, R> {
            /// The method that is called `name`.
            ///
            /// # Panics
            /// If that has more than 255 bytes.
            pub const fn new(name: &'static str) -> Self {
                assert!(name.len() <= u8::MAX as usize, "a method's name may have up to 255 bytes");
                Self(name, PhantomData)
            }

            /// Its name.
            pub const fn name(self) -> &'static str {
                self.0
            }
        }

        impl<Q, R> Clone for $name<Q, R> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<Q, R> Copy for $name<Q, R> {}

        impl<Q, R> fmt::Debug for $name<Q, R> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.0).finish()
            }
        }
    };
}

method_type! {
    /// A method that takes a `Q` and gives one `R`.
    Method
}

method_type! {
    /// A method that takes a `Q` and gives any number of `R`.
    Streaming
}

method_type! {
    /// A method that takes any number of `Q` and gives one `R`.
    Upload
}

method_type! {
    /// A method that takes any number of `Q` and, at the same time, gives any number of `R`.
    Duplex
}
