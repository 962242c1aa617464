// Top-k, top-p and min-p of one whole row, as a floor on its y. Nothing is sorted: see vocab/cuts.py for the rules.
#pragma once

#include <functional>
#include <vector>

#include "tile.h"

namespace ragged {

// The least float that is not below `floor`.
inline float at_least(double floor) {
  const float rounded = floor;
  return rounded < floor ? std::nextafter(rounded, kInf) : rounded;
}

class Cuts {
 public:
  std::vector<float> maxima;  // of each block
  float maximum = -kInf;      // NaN if the row holds one

  Cuts(const Tile& tile, int64_t row) : tile_(tile), row_(row), sharpness_(tile.sharpness_of(row)) {
    bool has_nan = false;
    maxima.reserve(ceil_div(tile.width, kBlock));
    for (int64_t column = 0; column < tile.width; column += kBlock) {
      const Block block(tile, row, column);
      for (int64_t i = 0; i < kBlock; i += kLine) block.prefetch_ahead(i);
      maxima.push_back(block.maximum()), has_nan |= block.has_nan();
    }
    maximum = has_nan ? std::nanf("") : *std::max_element(maxima.begin(), maxima.end());
  }

  // The maximum must be finite.
  double floor(int64_t top_k, double top_p, double min_p, bool min_p_first) const {
    const bool counts = top_k > 0 && top_k < tile_.width;
    const double least = min_p ? maximum + std::log(min_p) / sharpness_ : -kInf;
    double floor = counts ? best_k(top_k) : -kInf;
    const bool narrows = min_p_first && top_p < 1 && least > floor;
    if (narrows) collect(at_least(least), [bound = at_least(least)](Vec y) { return y >= bound; });
    if (top_p < 1) floor = counts || narrows ? reach(top_p * mass(values_.begin(), values_.end())) : nucleus(top_p);
    return std::max(floor, least);
  }

 private:
  using Place = std::vector<float>::iterator;
  static constexpr int kBinsAnOctave = 32, kBins = 64 * kBinsAnOctave;

  // Fills `values_` with the y that `wanted` picks, from the blocks that reach `least`.
  template <class Wanted>
  void collect(float least, Wanted wanted) const {
    values_.clear();
    for (size_t i = 0; i < maxima.size(); ++i) {
      if (maxima[i] < least) continue;
      const Block block(tile_, row_, i * kBlock);
      block.each_where(wanted, [&](int64_t place) { values_.push_back(block.y[place]); });
    }
  }

  static float kth_greatest(std::vector<float>& values, int64_t k) {
    if (k > int64_t(values.size())) return -kInf;
    std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
    return values[k - 1];
  }

  // The k-th greatest y. It leaves the y that are kept in `values_`.
  float best_k(int64_t k) const {
    const float bound = kth_greatest(values_ = maxima, k);  // k blocks each hold a y that is at least this
    collect(bound, [=](Vec y) { return (y >= bound) & (y > -kInf); });
    const float floor = kth_greatest(values_, k);
    values_.erase(std::remove_if(values_.begin(), values_.end(), [=](float y) { return y < floor; }), values_.end());
    return floor;
  }

  double mass(Place begin, Place end) const {
    double total = 0;
    for (; begin < end; ++begin) total += std::exp((double(*begin) - maximum) * sharpness_);
    return total;
  }

  // The greatest of `values_` whose mass, with that of the greater ones, reaches `target`. Each step halves the rest.
  float reach(double target) const {
    Place low = values_.begin(), high = values_.end();
    while (high - low > 1) {
      const Place middle = low + (high - low) / 2;
      std::nth_element(low, middle, high, std::greater<>());
      if (const double above = mass(low, middle); above >= target) high = middle;
      else target -= above, low = middle;
    }
    return *low;
  }

  // A histogram of the mass by d finds the bin in which top-p ends, and only that bin's values are looked at again.
  float nucleus(double top_p) const {
    const Centre centre(maximum, sharpness_);
    auto bin_of = [=](Vec y) {  // NaN, from a sharpness that float cannot hold, must take a bin too
      return __builtin_convertvector(-max(centre(y) * float(kBinsAnOctave), splat(1 - kBins)), Ints);
    };
    double histogram[2][kBins] = {}, total = 0;  // two, so that neighbours in one bin do not wait for each other
    alignas(64) float masses[kBlock];
    alignas(64) int32_t bins[kBlock];
    for (size_t index = 0; index < maxima.size(); ++index) {
      if (maxima[index] == -kInf) continue;
      const Block block(tile_, row_, index * kBlock);
      for (int64_t i = 0; i < block.padded; i += kLanes)
        store(masses + i, exp2(clamp_exponent(centre(block[i])))), write(bins + i, bin_of(block[i]));
      for (int64_t i = 0; i < block.padded; i += 2)
        histogram[0][bins[i]] += masses[i], histogram[1][bins[i + 1]] += masses[i + 1];
    }
    for (int bin = 0; bin < kBins; ++bin) total += histogram[0][bin] += histogram[1][bin];
    double above = 0;
    int32_t bin = 0;
    while (bin < kBins - 1 && above + histogram[0][bin] < top_p * total) above += histogram[0][bin++];
    collect(-std::numeric_limits<float>::max(), [=](Vec y) { return (bin_of(y) == bin) & (y > -kInf); });
    return values_.empty() ? -kInf : reach(top_p * total - above);
  }

  const Tile& tile_;
  const int64_t row_;
  const double sharpness_;
  mutable std::vector<float> values_;
};

}  // namespace ragged
