//! The error of a fit at sizes that were held out of it.

use super::fit::Fit;
use super::model::DelayModel;
use super::sample::RelativeErrors;

/// Up to this many sizes, each size is a fold of its own.
const MAX_LEAVE_ONE_OUT_SIZES: usize = 64;
/// The number of interleaved folds for longer sweeps.
const FOLD_COUNT: usize = 5;

/// The relative errors at held-out sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossValidation {
    /// The number of fits, each without one fold of the sizes.
    pub fold_count: usize,
    /// The errors at the sizes that are not outliers.
    pub errors: RelativeErrors,
    /// The errors at all sizes.
    pub errors_with_outliers: RelativeErrors,
}

impl Fit {
    /// Repeats the whole fit, including outlier detection, without each fold of the sizes, and compares its
    /// predictions with that fold. Returns `None` if a fold leaves too few sizes for a fit.
    pub fn cross_validate(&self, max_segments: usize) -> Option<CrossValidation> {
        let mut samples = [&self.samples[..], &self.outliers].concat();
        samples.sort_unstable_by_key(|sample| sample.size_bytes);
        let fold_count = if samples.len() <= MAX_LEAVE_ONE_OUT_SIZES { samples.len() } else { FOLD_COUNT };
        let fit_without_fold = |fold: usize| {
            let training_indices = (0..samples.len()).filter(|index| index % fold_count != fold);
            let training_samples = Vec::from_iter(training_indices.map(|index| samples[index]));
            DelayModel::fit(&training_samples, max_segments).ok().map(|fit| fit.model)
        };
        let models: Vec<DelayModel> = (0..fold_count).map(fit_without_fold).collect::<Option<_>>()?;

        let (mut inlier_errors, mut all_errors) = (Vec::new(), Vec::new());
        for (sample, model) in samples.iter().zip(models.iter().cycle()) {
            let error = sample.relative_error(model.delay_us(sample.size_bytes));
            all_errors.push(error);
            if self.outliers.binary_search_by_key(&sample.size_bytes, |outlier| outlier.size_bytes).is_err() {
                inlier_errors.push(error);
            }
        }
        Some(CrossValidation {
            fold_count,
            errors: RelativeErrors::summarize(inlier_errors.into_iter())?,
            errors_with_outliers: RelativeErrors::summarize(all_errors.into_iter())?,
        })
    }
}
