//! The rules of the `Auto` strategy, for a rollout that still has old pods.

use k8s_openapi::jiff::SignedDuration;

use super::mode::Mode;

/// All that the rules look at.
pub struct Situation<'a> {
    pub template: &'a str,
    pub replicas: i32,
    /// Old and new pods together, up to `replicas`.
    pub ready: i32,
    /// Set once this rollout has begun to make room.
    pub min_ready: Option<i32>,
    pub room: Room,
    pub unready_old_pods: Unready,
    pub surge_wait: SignedDuration,
}

/// Whether a new pod lacks room that an old one holds.
#[derive(Clone, Copy)]
pub enum Room {
    Enough,
    /// It has done so for less than the surge wait.
    Awaited {
        left: SignedDuration,
    },
    NoneCame,
}

#[derive(Clone, Copy)]
pub enum Unready {
    None,
    /// At least one may only be restarting.
    MayRecover,
    /// All are stuck, crash again and again, or have been unready for the surge wait.
    Broken,
}

impl Situation<'_> {
    /// The first row that matches decides.
    pub fn mode(&self) -> Mode {
        use {
            Room::*,
            Unready::{Broken, MayRecover},
        };
        match (self.min_ready, self.room, self.unready_old_pods, self.ready, self.replicas) {
            // Making room goes on once it has begun. The minimum falls only with the count, so
            // that scaling up never costs a ready pod.
            (Some(min), _, _, ready, replicas @ 2..) => {
                self.making_room(min.max(ready - 1).clamp(1, replicas - 1))
            }
            // Nothing is in the way of a surge.
            (_, Enough, _, _, _) => Mode::Surge,
            // An old pod that is about to serve again must not be given up.
            (_, _, MayRecover, _, _) => Mode::AwaitingRoom { left: self.surge_wait },
            // Nothing serves, so nothing is lost.
            (_, _, _, 0, _) => Mode::Replace,
            // Kubernetes stops old pods that are not ready first, but only within `maxUnavailable`.
            (_, _, Broken, _, 2..) => Mode::Replace,
            // A node autoscaler gets its time.
            (_, Awaited { left }, _, _, _) => Mode::AwaitingRoom { left },
            // The last ready pod is never given up.
            (_, NoneCame, _, 1, _) => Mode::NoRoom,
            // One of several is.
            (_, NoneCame, _, ready, _) => self.making_room(ready - 1),
        }
    }

    fn making_room(&self, min_ready: i32) -> Mode {
        let template = self.template.to_owned();
        Mode::MakingRoom { template, min_ready, unavailable: self.replicas - min_ready }
    }
}
