//! Tests of the drivers against register-level mocks, for conditions that no available emulator can produce.

mod igb;
mod ixgbe;
mod mock;
mod removal;
mod virtio;
