//! The search for the slowest WAN link that a program tolerates.

use crate::error::Result;

/// A program tolerates a network on which it keeps this percentage of its single-site speed-up.
pub(super) const MIN_SPEED_UP_PERCENT: f64 = 60.0;
/// Three bisections narrow a tenfold step of the grid to a factor of 1.33, over which run time is nearly linear.
const BISECTION_COUNT: usize = 3;

/// The largest tolerated slowdown: the factor by which a WAN link is worse than the best of the grid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Limit {
    /// The program does not tolerate the best link of the grid.
    BelowGrid,
    At(f64),
    /// The program tolerates the worst link of the grid, which has this slowdown.
    AboveGrid(f64),
}

impl Limit {
    /// Searches between the last tolerated point and the first other one. Each of `points` is a slowdown with its
    /// speed-up percentage, and `measure_percent` measures further points.
    pub(super) fn search(
        points: &[(f64, f64)],
        measure_percent: &dyn Fn(f64) -> Result<f64>,
    ) -> Result<Limit> {
        let (mut lower, mut upper) =
            match points.iter().position(|&(_, percent)| percent < MIN_SPEED_UP_PERCENT) {
                Some(0) => return Ok(Limit::BelowGrid),
                Some(index) => (points[index - 1], points[index]),
                None => return Ok(Limit::AboveGrid(points[points.len() - 1].0)),
            };
        for _ in 0..BISECTION_COUNT {
            let slowdown = (lower.0 * upper.0).sqrt();
            let percent = measure_percent(slowdown)?;
            if percent < MIN_SPEED_UP_PERCENT {
                upper = (slowdown, percent);
            } else {
                lower = (slowdown, percent);
            }
        }
        // Interpolate in run time, which is the reciprocal of the speed-up.
        let ((lower_slowdown, lower_percent), (upper_slowdown, upper_percent)) = (lower, upper);
        let fraction = (MIN_SPEED_UP_PERCENT.recip() - lower_percent.recip())
            / (upper_percent.recip() - lower_percent.recip());
        Ok(Limit::At(lower_slowdown + fraction * (upper_slowdown - lower_slowdown)))
    }

    /// Formats the limit as the link parameter that `to_parameter` computes from a slowdown.
    pub(super) fn format(self, to_parameter: impl Fn(f64) -> f64) -> String {
        match self {
            Limit::BelowGrid => "none".into(),
            Limit::At(slowdown) => format!("{:.3}", to_parameter(slowdown)),
            Limit::AboveGrid(slowdown) => format!("beyond {:.3}", to_parameter(slowdown)),
        }
    }

    /// Returns a lower bound for the ratio of this limit to the larger of `baselines`, if one is known.
    pub(super) fn compute_gain(self, baselines: [Limit; 2]) -> Option<f64> {
        let (Limit::At(slowdown) | Limit::AboveGrid(slowdown)) = self else { return None };
        let [first, second] = baselines.map(|baseline| match baseline {
            Limit::BelowGrid => Some(slowdown),
            Limit::At(baseline_slowdown) => Some(slowdown / baseline_slowdown),
            Limit::AboveGrid(_) => None,
        });
        Some(first?.min(second?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_finds_threshold_when_run_time_is_nonlinear() {
        let compute_percent = |slowdown: f64| 100.0 / (1.0 + (slowdown / 45.0).sqrt());
        let search_limit = |slowdowns: &[f64]| {
            let points =
                Vec::from_iter(slowdowns.iter().map(|&slowdown| (slowdown, compute_percent(slowdown))));
            Limit::search(&points, &|slowdown| Ok(compute_percent(slowdown))).unwrap()
        };
        assert!(
            matches!(search_limit(&[1.0, 10.0, 100.0]), Limit::At(slowdown) if (slowdown - 20.0).abs() < 0.2)
        );
        assert_eq!(search_limit(&[1.0, 10.0]), Limit::AboveGrid(10.0));
        assert_eq!(search_limit(&[100.0]), Limit::BelowGrid);
    }

    #[test]
    fn gain_is_relative_to_better_baseline() {
        assert_eq!(Limit::At(60.0).compute_gain([Limit::At(2.0), Limit::At(20.0)]), Some(3.0));
        assert_eq!(Limit::At(60.0).compute_gain([Limit::At(2.0), Limit::AboveGrid(100.0)]), None);
    }
}
