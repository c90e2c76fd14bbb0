//! Deadlock-free source routes.

mod dimension_order;
mod routes;
mod source_route;
mod up_down;

pub use routes::Routes;
pub use source_route::{NoRoute, RouteError, Turn};
