// What every kernel needs from Python: threads, and tensors as pointers. library.py mirrors these types.
#pragma once

#include <algorithm>

#include "simd.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace ragged {

// torch_parallel_for and torch_get_num_threads, so that the kernels share torch's pool and its thread count.
struct Threads {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                          void* context);
  int32_t (*count)(uint32_t* out);
};
inline Threads threads;

inline int64_t thread_count() {
  uint32_t count = 1;
  threads.count(&count);
  return count;
}

// Calls body(begin, end) on runs that cover [0, total), in parallel if there are more than `grain` items.
template <class Body>
void parallel_for(int64_t total, int64_t grain, Body body) {
  if (total <= 0) return;
  if (total <= grain) return body(int64_t{0}, total);
  auto trampoline = [](int64_t begin, int64_t end, void* context) { (*static_cast<Body*>(context))(begin, end); };
  threads.parallel_for(0, total, std::max<int64_t>(grain, 1), trampoline, &body);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum DType : int64_t { kFloat32, kBFloat16, kFloat16 };

// Calls body with a value of the element type: `with_dtype(d, [&](auto tag) { using T = decltype(tag); ... })`.
template <class Body>
INLINE void with_dtype(DType dtype, Body body) {
  if (dtype == kFloat32) body(float{});
  else if (dtype == kBFloat16) body(BFloat16{});
  else body(Half{});
}

// Rows of a tensor. Strides count elements.
struct Matrix {
  void* data;            // null if the tensor is absent
  const int64_t* index;  // row i is row index[i] of the tensor; null if it is row i
  int64_t row_stride, column_stride;
  DType dtype;  // of a floating-point tensor that may be narrow

  template <class T>
  INLINE T* at(int64_t row, int64_t column = 0) const {
    return static_cast<T*>(data) + (index ? index[row] : row) * row_stride + column * column_stride;
  }

  // These rows from `row` on. There must be no index.
  Matrix from_row(int64_t row) const {
    return {dtype == kFloat32 ? (void*)at<float>(row) : at<BFloat16>(row), nullptr, row_stride, column_stride, dtype};
  }

  // Calls body(i, vector) for each vector of a run of `count` elements, of which the last may be filled with zeros.
  template <class Body>
  INLINE void each(int64_t row, int64_t column, int64_t count, Body body) const {
    with_dtype(dtype, [&](auto tag) {
      const auto* from = at<decltype(tag)>(row, column);
      const int64_t stride = column_stride, whole = stride == 1 ? count / kLanes * kLanes : 0;
      for (int64_t i = 0; i < whole; i += kLanes) body(i, load(from + i));
      for (int64_t i = whole; i < count; i += kLanes) body(i, load_some(from + i * stride, count - i, stride));
    });
  }

  // Writes whole vectors, so `out` needs room for `count` rounded up.
  void widen(int64_t row, int64_t column, int64_t count, float* out) const {
    each(row, column, count, [out](int64_t i, Vec v) { store(out + i, v); });
  }

  // Stores source(i) to each vector of a run of `count` elements.
  template <class Source>
  INLINE void fill(int64_t row, int64_t column, int64_t count, Source source) const {
    with_dtype(dtype, [&](auto tag) {
      auto* to = at<decltype(tag)>(row, column);
      const int64_t stride = column_stride, whole = stride == 1 ? count / kLanes * kLanes : 0;
      for (int64_t i = 0; i < whole; i += kLanes) store(to + i, source(i));
      for (int64_t i = whole; i < count; i += kLanes) store_some(to + i * stride, source(i), count - i, stride);
    });
  }
};

constexpr int kLine = 16;  // the floats in a cache line

// Never faults, so the address may lie past any tensor. It is an integer because such a pointer would be undefined.
INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // GCC takes a function that only prefetches for pure, and drops its calls
}

}  // namespace ragged
