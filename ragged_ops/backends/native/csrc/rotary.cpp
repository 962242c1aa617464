// Rotary position embedding. It is bound by memory, so each value is read once and written once, in address order.
#include <vector>

#include "runtime.h"

namespace ragged {

// A [tokens, heads, head_dim] input with a last stride of 1, and its output, which may be the same memory.
struct Heads {
  const void* in;
  void* out;
  int64_t count;
  int64_t in_token_stride, in_head_stride, out_token_stride, out_head_stride;
};

struct Rotation {
  Heads tensors[2];        // q and k; one that is absent has no heads
  const float *cos, *sin;  // [tokens, pairs]
  int64_t tokens, pairs, head_dim;
  int64_t interleaved, inverse;
  DType dtype;
};

namespace {

constexpr int64_t kValuesPerTask = 1 << 15;
constexpr int64_t kPrefetchBytes = 2048;

// Calls body(i, load, store) for each vector of `count` values. The tail takes the same arithmetic as the rest.
template <class Body>
INLINE void each_vector(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    body(i, [](auto* p) { return load(p); }, [](auto* p, Vec v) { store(p, v); });
  if (const int64_t rest = count - i)
    body(i, [rest](auto* p) { return load_some(p, rest); }, [rest](auto* p, Vec v) { store_some(p, v, rest); });
}

// Pairs (i, i + pairs).
template <class T>
INLINE void turn_halves(const T* in, T* out, const float* cos, const float* sin, int64_t pairs) {
  each_vector(pairs, [=](int64_t i, auto get, auto put) {
    const Vec a = get(in + i), b = get(in + pairs + i), c = load(cos + i), s = load(sin + i);
    put(out + i, fma(a, c, -(b * s)));
    put(out + pairs + i, fma(b, c, a * s));
  });
}

// Pairs (2i, 2i + 1). With the tables spread as (c, c) and (-s, s), a vector needs only its neighbours swapped.
template <class T>
INLINE void turn_neighbours(const T* in, T* out, const float* cos, const float* sin, int64_t pairs) {
  each_vector(2 * pairs, [=](int64_t i, auto get, auto put) {
    const Vec x = get(in + i);
    put(out + i, fma(x, load(cos + i), shuffle<Swap<1>>(x, x) * load(sin + i)));
  });
}

// One token's row of the tables, laid out as above for all its heads to share.
template <bool Interleaved>
INLINE void spread(const Rotation& call, int64_t token, float* __restrict cos, float* __restrict sin) {
  const float sign = call.inverse ? -1 : 1;
  for (int64_t i = 0; i < call.pairs; ++i) {
    const float c = call.cos[token * call.pairs + i], s = sign * call.sin[token * call.pairs + i];
    if constexpr (Interleaved) cos[2 * i] = cos[2 * i + 1] = c, sin[2 * i] = -s, sin[2 * i + 1] = s;
    else cos[i] = c, sin[i] = s;
  }
}

// `call` is a copy, so that the compiler knows that no store can change it.
template <class T, bool Interleaved>
void turn_tokens(const Rotation call, int64_t begin, int64_t end) {
  const int64_t width = 2 * call.pairs, head_bytes = call.head_dim * sizeof(T);
  std::vector<float> tables(2 * round_up(width, kLanes));
  float *cos = tables.data(), *sin = cos + tables.size() / 2;
  for (int64_t token = begin; token < end; ++token) {
    spread<Interleaved>(call, token, cos, sin);
    for (const Heads heads : call.tensors) {
      for (int64_t head = 0; head < heads.count; ++head) {
        const T* in = static_cast<const T*>(heads.in) + token * heads.in_token_stride + head * heads.in_head_stride;
        T* out = static_cast<T*>(heads.out) + token * heads.out_token_stride + head * heads.out_head_stride;
        for (int64_t line = 0; line < head_bytes; line += 64) prefetch(uintptr_t(in) + kPrefetchBytes + line);
        if constexpr (Interleaved) turn_neighbours(in, out, cos, sin, call.pairs);
        else turn_halves(in, out, cos, sin, call.pairs);
        if (in != out) std::copy(in + width, in + call.head_dim, out + width);
      }
    }
  }
}

}  // namespace

EXPORT void rotary(const Rotation* call) {
  const int64_t values_per_token = (call->tensors[0].count + call->tensors[1].count) * call->head_dim;
  if (values_per_token == 0) return;
  parallel_for(call->tokens, kValuesPerTask / values_per_token, [call](int64_t begin, int64_t end) {
    with_dtype(call->dtype, [&](auto tag) {
      if (call->interleaved) turn_tokens<decltype(tag), true>(*call, begin, end);
      else turn_tokens<decltype(tag), false>(*call, begin, end);
    });
  });
}

}  // namespace ragged
