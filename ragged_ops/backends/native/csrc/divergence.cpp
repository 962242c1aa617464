// The state of vocab/divergence.py, and its gradient.
#include "tile.h"

namespace ragged {
namespace {

enum Column { kMaxP, kSumP, kMaxQ, kSumQ, kCross, kEscaped };

struct Terms {
  Vec e_p, e_q, gap;  // the gap is d_p - d_q in base 2, and 0 where it does not count

  INLINE Terms(const Centre& centre_p, Vec y_p, const Centre& centre_q, Vec y_q) {
    const Vec d_p = centre_p(y_p), d_q = centre_q(y_q);
    e_p = exp2(clamp_exponent(d_p)), e_q = exp2(clamp_exponent(d_q));
    gap = (e_p == 0) | (y_q == -kInf) ? Vec{} : d_p - d_q;
  }
};

void fold_row(double* state, const Tile& tile_p, const Tile& tile_q, int64_t row) {
  const double sharpness_p = tile_p.sharpness_of(row), sharpness_q = tile_q.sharpness_of(row);
  for (int64_t column = 0; column < tile_p.width; column += kBlock) {
    const Block p(tile_p, row, column), q(tile_q, row, column);
    const double shift_p = raise_maximum(state[kMaxP], p.maximum(), sharpness_p);
    const double shift_q = raise_maximum(state[kMaxQ], q.maximum(), sharpness_q);
    if (shift_p || shift_q) {
      const double decay = std::exp(shift_p), cross = state[kCross] + (shift_p - shift_q) * state[kSumP];
      state[kCross] = decay ? decay * cross : 0;  // logits masked with -3e38 may have overflowed it
      state[kSumP] *= decay;
      state[kSumQ] *= std::exp(shift_q);
    }
    const Centre centre_p(state[kMaxP], sharpness_p), centre_q(state[kMaxQ], sharpness_q);
    Vec sum_p = {}, sum_q = {}, cross = {}, escaped = {};
    for (int64_t i = 0; i < p.padded; i += kLanes) {
      p.prefetch_next(i), q.prefetch_next(i);
      const Terms terms(centre_p, p[i], centre_q, q[i]);
      sum_p += terms.e_p, sum_q += terms.e_q, cross = fma(terms.e_p, terms.gap, cross);
      escaped += (q[i] == -kInf) & (p[i] != -kInf) ? splat(1) : Vec{};
    }
    state[kSumP] += sum_lanes(sum_p), state[kSumQ] += sum_lanes(sum_q);
    state[kCross] += kLn2 * sum_lanes(cross), state[kEscaped] += sum_lanes(escaped);
  }
}

void differentiate_row(const double* state, const double* upstream, const Tile& tile_p, const Tile& tile_q,
                       const Matrix& out_p, const Matrix& out_q, int64_t row) {
  const double sharpness_p = tile_p.sharpness_of(row), sharpness_q = tile_q.sharpness_of(row);
  const Centre centre_p(state[kMaxP], sharpness_p), centre_q(state[kMaxQ], sharpness_q);
  const Vec constant_p = splat(sharpness_p * (upstream[kSumP] + upstream[kCross]));
  const Vec per_gap = splat(sharpness_p * kLn2 * upstream[kCross]);
  const Vec per_e_q = splat(sharpness_q * upstream[kSumQ]), per_e_p = splat(-sharpness_q * upstream[kCross]);
  alignas(64) float grad_p[kBlock], grad_q[kBlock];
  for (int64_t column = 0; column < tile_p.width; column += kBlock) {
    const Block p(tile_p, row, column), q(tile_q, row, column);
    for (int64_t i = 0; i < p.padded; i += kLanes) {
      p.prefetch_next(i), q.prefetch_next(i);
      const Terms terms(centre_p, p[i], centre_q, q[i]);
      store(grad_p + i, terms.e_p * fma(terms.gap, per_gap, constant_p));
      store(grad_q + i, fma(terms.e_q, per_e_q, terms.e_p * per_e_p));
    }
    if (out_p.data) p.chain(grad_p, out_p);
    if (out_q.data) q.chain(grad_q, out_q);
  }
}

}  // namespace

EXPORT void divergence_fold(const Matrix* state, const Tile* p, const Tile* q) {
  for_each_row(*p, [&](int64_t row) { fold_row(state->at<double>(row), *p, *q, row); });
}

EXPORT void divergence_gradient(const Matrix* state, const Matrix* upstream, const Tile* p, const Tile* q,
                                const Matrix* out_p, const Matrix* out_q) {
  for_each_row(*p, [&](int64_t row) {
    differentiate_row(state->at<double>(row), upstream->at<double>(row), *p, *q, *out_p, *out_q, row);
  });
}

}  // namespace ragged
