//! Seeded property tests of the delivery guarantee: every message arrives once, intact and in order, or its loss is
//! reported. Each test makes random API calls in virtual time, under outages, pauses and slow receivers.
//!
//! `LANAI_SEED` sets the first seed and `LANAI_SEED_COUNT` the number of seeds.

mod groups;
mod port_model;
mod ports;
mod scenario;
mod vis;
