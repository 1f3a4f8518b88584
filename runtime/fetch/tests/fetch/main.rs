//! Downloads from a stand-in for the hub and from a real SeaweedFS, on loopback.

/// Makes two tests of each function that takes an `Origin`. Attributes apply to the hub's test.
macro_rules! from_hub_and_s3 {
    ($($(#[$needs:meta])* $test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            $(#[$needs])*
            fn hub() {
                super::$test(crate::parts::Origin::hub());
            }

            #[test]
            #[ignore = "needs SeaweedFS"]
            fn s3() {
                super::$test(crate::parts::Origin::s3());
            }
        }
    )*};
}

mod cache;
mod hub;
mod network;
mod parts;
mod regions;
mod s3;
mod templates;
mod transfer;
