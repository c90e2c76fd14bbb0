//! Quality of service: per-flow parameters, packet schedulers, link arbitration and admission control.

pub(crate) mod admission;
pub(crate) mod arbiter;
pub(crate) mod priority;
pub(crate) mod proportional;
pub(crate) mod scheduler;
pub(crate) mod service;
#[cfg(test)]
mod tests;
