//! The cable protocol over queues in memory, and the verbs link over the virtual device and
//! Soft-RoCE.

#![cfg(not(loom))]

#[path = "../conformance/allocations.rs"]
mod allocations;
#[path = "../conformance/contract.rs"]
mod contract;
#[path = "../conformance/messages.rs"]
mod messages;
#[path = "../conformance/suite.rs"]
mod suite;

mod job;
mod layout;
mod model;
mod packing;
mod protocol;
mod softroce;
mod traffic;
mod virtual_device;

use suite::conformance;
