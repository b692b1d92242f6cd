//! The two numberings of ranks, and tables that take only one of them as an index.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use serde::{Deserialize, Serialize};

/// A rank's number in the whole job. Channels, the control plane and failures know no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorldRank(pub usize);

/// A rank's number within one group, as calls and programs give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupRank(pub usize);

impl WorldRank {
    /// The set that holds only this rank.
    #[inline]
    pub(crate) fn bit(self) -> u64 {
        1 << self.0
    }
}

impl fmt::Display for WorldRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The ranks in a set that has a bit for each, lowest first.
#[inline]
pub(crate) fn ranks_in(set: u64) -> impl Iterator<Item = WorldRank> {
    boltmesh_schedule::members(set).map(WorldRank)
}

/// A value for each rank. It is a slice in all but its index, which must be an `R`.
pub(crate) struct PerRank<T, R = WorldRank>(Box<[T]>, PhantomData<R>);

impl<T> PerRank<T> {
    pub fn ranks(&self) -> impl Iterator<Item = WorldRank> + use<T> {
        (0..self.len()).map(WorldRank)
    }
}

impl<T, R> FromIterator<T> for PerRank<T, R> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self(values.into_iter().collect(), PhantomData)
    }
}

impl<T, R> Deref for PerRank<T, R> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T, R> DerefMut for PerRank<T, R> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

macro_rules! index_by {
    ($rank:ident) => {
        impl<T> Index<$rank> for PerRank<T, $rank> {
            type Output = T;

            fn index(&self, rank: $rank) -> &T {
                &self.0[rank.0]
            }
        }

        impl<T> IndexMut<$rank> for PerRank<T, $rank> {
            fn index_mut(&mut self, rank: $rank) -> &mut T {
                &mut self.0[rank.0]
            }
        }
    };
}

index_by!(WorldRank);
index_by!(GroupRank);
