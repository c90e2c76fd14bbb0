//! The library behind `lanai study`, for custom experiments: [`ranks`] runs a program on each node of a simulated
//! cluster, and [`grid`] sweeps it over the WAN latency and rate of a two-layer network (sites connected by WAN
//! links).
//!
//! ```
//! use lanai_userlib::group::Sum;
//!
//! let run = lanai::ranks::run(&"network.topology = 'mesh:2x2'".parse()?, |group| {
//!     let mut total = [group.rank() as u32];
//!     group.all_reduce(&mut total, Sum).map(|()| total[0])
//! })?;
//! assert_eq!(run.results, [6; 4]);
//! println!("elapsed virtual time: {:?}", run.elapsed());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(unreachable_pub, clippy::missing_errors_doc, clippy::missing_panics_doc)]

pub mod grid;
#[cfg(any(doctest, test))]
mod manual;
#[doc(hidden)]
pub mod plot;
pub mod ranks;
#[doc(hidden)]
pub mod sweep;

pub use plot::HeatMap;
