//! Means and differences with their confidence intervals.
//!
//! All work on logarithms: timing noise is a share of the time, and a rate's interval is then the
//! inverse of its time's.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// The chance that an interval misses the truth, and that a whole report has a false difference.
pub const RISK: f64 = 0.05;
/// A ratio must be surely further from 1 than this to count as a difference.
const NEGLIGIBLE: f64 = 1.01;
/// And surely nearer to 1 than this to count as none.
const ALIKE: f64 = 1.1;
/// The most that a sweep may have.
pub const MAX_REPEATS: usize = 1000;

/// A geometric mean, or a ratio of two. One sample gives no interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub mean: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

/// The mean of the logarithms, its variance, and the degrees of freedom.
fn moments(samples: &[f64]) -> (f64, f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.iter().map(|sample| sample.ln()).sum::<f64>() / count;
    let squares: f64 = samples
        .iter()
        .map(|sample| (sample.ln() - mean).powi(2))
        .sum();
    (mean, squares / (count - 1.0) / count, count - 1.0)
}

impl Estimate {
    fn new((mean, variance, freedom): (f64, f64, f64), risk: f64) -> Self {
        let student = StudentsT::new(0.0, 1.0, freedom)
            .ok()
            .filter(|_| variance.is_finite());
        let reach = student.map(|student| student.inverse_cdf(1.0 - risk / 2.0) * variance.sqrt());
        let end = |sign: f64| {
            reach
                .map(|reach| (mean + sign * reach).exp())
                .filter(|_| reach < Some(500.0))
        };
        Self {
            mean: mean.exp(),
            low: end(-1.0),
            high: end(1.0),
        }
    }

    /// By Student's t.
    pub fn of(samples: &[f64]) -> Option<Self> {
        (!samples.is_empty()).then(|| Self::new(moments(samples), RISK))
    }

    /// `a` over `b`, by Welch's t. The risk is shared among all of a report's `comparisons`.
    pub fn ratio(a: &[f64], b: &[f64], comparisons: usize) -> Self {
        Self::welch(moments(a), moments(b), comparisons)
    }

    fn welch(a: (f64, f64, f64), b: (f64, f64, f64), comparisons: usize) -> Self {
        let variance = a.1 + b.1;
        let freedom = variance.powi(2) / (a.1.powi(2) / a.2 + b.1.powi(2) / b.2);
        let freedom = if variance == 0.0 { a.2 + b.2 } else { freedom };
        Self::new((a.0 - b.0, variance, freedom), RISK / comparisons as f64)
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        self.low.zip(self.high)
    }
}

/// What a ratio of speeds shows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Faster,
    Slower,
    NoMeasurableDifference,
    /// The interval holds both equality and differences that would matter.
    TooNoisy,
    TooFewRepeats,
}

impl Conclusion {
    pub fn of(ratio: &Estimate) -> Self {
        match ratio.interval() {
            None => Self::TooFewRepeats,
            Some((low, _)) if low > NEGLIGIBLE => Self::Faster,
            Some((_, high)) if high < 1.0 / NEGLIGIBLE => Self::Slower,
            Some((low, high)) if low > 1.0 / ALIKE && high < ALIKE => Self::NoMeasurableDifference,
            Some(_) => Self::TooNoisy,
        }
    }
}

/// The repeats that would settle a ratio that is too noisy, if its mean and its noise stayed as
/// they are. None if no sweep is long enough.
pub fn repeats_needed(a: &[f64], b: &[f64], comparisons: usize) -> Option<usize> {
    let with = |samples: &[f64], repeats: usize| {
        let (mean, variance, freedom) = moments(samples);
        (
            mean,
            variance * (freedom + 1.0) / repeats as f64,
            repeats as f64 - 1.0,
        )
    };
    let more: Vec<usize> = (a.len().min(b.len()) + 1..=MAX_REPEATS).collect();
    let noisy = more.partition_point(|&repeats| {
        let ratio = Estimate::welch(with(a, repeats), with(b, repeats), comparisons);
        Conclusion::of(&ratio) == Conclusion::TooNoisy
    });
    more.get(noisy).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_is_the_tables() {
        // Logarithms 1 to 5: mean 3, standard error 0.7071, and t is 2.776 at 4 degrees.
        let samples = [1.0, 2.0, 3.0, 4.0, 5.0].map(f64::exp);
        let (low, high) = Estimate::of(&samples).unwrap().interval().unwrap();
        assert!((low.ln() - 1.0368).abs() < 1e-3 && (high.ln() - 4.9632).abs() < 1e-3);
        assert_eq!(Estimate::of(&[2.0]).unwrap().interval(), None);
    }

    #[test]
    fn conclusions() {
        let conclusion = |a: &[f64], b: &[f64]| Conclusion::of(&Estimate::ratio(a, b, 3));
        let (slow, fast) = ([10.0, 10.2, 9.9, 10.1], [12.0, 12.1, 11.8, 12.3]);
        assert_eq!(conclusion(&fast, &slow), Conclusion::Faster);
        assert_eq!(conclusion(&slow, &fast), Conclusion::Slower);
        assert_eq!(conclusion(&[8.0, 16.0, 12.0], &slow), Conclusion::TooNoisy);
        assert_eq!(
            conclusion(&[1.005; 3], &[1.0; 3]),
            Conclusion::NoMeasurableDifference
        );
        assert_eq!(conclusion(&fast, &[10.0]), Conclusion::TooFewRepeats);
    }

    #[test]
    fn the_repeats_that_are_asked_for_settle_a_noisy_ratio() {
        // Samples with a given mean and standard deviation of their logarithms.
        let samples = |mean: f64, count: usize| {
            let middle = (count - 1) as f64 / 2.0;
            let spread = (count as f64 * (count + 1) as f64 / 12.0).sqrt();
            let sample = |index| (mean + 0.3 * (index as f64 - middle) / spread).exp();
            (0..count).map(sample).collect::<Vec<_>>()
        };
        for (mean, settled) in [
            (0.5, Conclusion::Faster),
            (0.0, Conclusion::NoMeasurableDifference),
        ] {
            let conclusion = |count| {
                Conclusion::of(&Estimate::ratio(
                    &samples(mean, count),
                    &samples(0.0, count),
                    9,
                ))
            };
            let needed = repeats_needed(&samples(mean, 3), &samples(0.0, 3), 9).unwrap();
            assert_eq!(
                [conclusion(needed - 1), conclusion(needed)],
                [Conclusion::TooNoisy, settled]
            );
        }
        assert_eq!(repeats_needed(&[1.0, 100.0], &[1.0, 100.0], 9), None);
    }

    /// Reports of twelve comparisons of noise with noise.
    #[test]
    fn few_reports_find_a_difference_where_there_is_none() {
        let mut state = 1u64;
        let mut uniform = || {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 11) as f64 / (1u64 << 53) as f64
        };
        let mut samples =
            || [(); 5].map(|()| (0.3 * (0..12).map(|_| uniform()).sum::<f64>()).exp());
        let mut differs = || {
            let conclusion = Conclusion::of(&Estimate::ratio(&samples(), &samples(), 12));
            matches!(conclusion, Conclusion::Faster | Conclusion::Slower)
        };
        let wrong = (0..1000).filter(|_| (0..12).any(|_| differs())).count();
        assert!((5..=50).contains(&wrong), "{wrong} of 1000");
    }
}
