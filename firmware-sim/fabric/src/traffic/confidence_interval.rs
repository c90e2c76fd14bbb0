//! Confidence intervals by the method of batch means, which is valid although successive packets are correlated.

/// The number of batches in a measurement window.
pub(super) const BATCH_COUNT: usize = 16;
/// The 97.5% quantile of Student's t with `BATCH_COUNT - 1` degrees of freedom.
const T_QUANTILE: f64 = 2.131;

/// Returns the half width of the 95% confidence interval of a ratio of two sums, such as latency over packets.
/// `batch_ends` has the cumulative numerator and denominator after each batch. The result is NaN if the denominator
/// stays zero.
pub(super) fn compute_ratio_half_width(batch_ends: impl Iterator<Item = (f64, f64)> + Clone) -> f64 {
    let (numerator, denominator) = batch_ends.clone().last().unwrap_or_default();
    let ratio = numerator / denominator;
    let (mut previous_residual, mut squared_sum) = (0.0, 0.0);
    for (numerator, denominator) in batch_ends {
        let residual = numerator - ratio * denominator;
        squared_sum += (residual - previous_residual).powi(2);
        previous_residual = residual;
    }
    let batch_count = BATCH_COUNT as f64;
    T_QUANTILE * (squared_sum * batch_count / (batch_count - 1.0)).sqrt() / denominator
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_width_matches_t_interval_when_batches_have_equal_size() {
        // Batch means that alternate between 3 and 1 have a standard error of sqrt(1 / 15).
        let batch_ends =
            (1..=16).map(|count| (f64::from(20 * count + 10 * (count % 2)), f64::from(10 * count)));
        assert!((compute_ratio_half_width(batch_ends) - 2.131 / 15_f64.sqrt()).abs() < 1e-12);
    }
}
