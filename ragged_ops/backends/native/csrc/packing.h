// The operands of matmul.cpp as 32-bit words, in the order in which its loop reads them.
#pragma once

#include <type_traits>
#include <vector>

#include "runtime.h"

namespace ragged {

// What a word holds, and the instruction that multiplies words. Sums are float32 in both.
struct Floats {
  using Element = float;
  static constexpr int64_t kPerWord = 1;
  static INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};
struct Pairs {
  using Element = BFloat16;
  static constexpr int64_t kPerWord = 2;
  static INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return dot_pairs(a, b, sum); }
};

constexpr int kRows = 6, kVectors = kRegisters / 8;  // the accumulators, which fill three quarters of the registers
constexpr int64_t kPanel = kVectors * kLanes;        // the columns that they cover
constexpr int64_t kDepth = 256;                      // the words in a chain; kRows of a then stay in L1
constexpr int64_t kStripe = 256;                     // the columns of b packed at once, which stay in L2

// Memory that will be read soon, fetched a little on each step of the inner loop.
struct Lookahead {
  uintptr_t address = 0, pace = 0;  // off if the pace is 0
};

// Prefetches `count` elements, from `ahead` elements after `from`.
template <class T>
INLINE void prefetch_run(const T* from, int64_t ahead, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T))
    prefetch(reinterpret_cast<uintptr_t>(from) + (ahead + i) * sizeof(T));
}

// Stores a run of a row as consecutive elements of words, and fills its last vector with zeros.
template <class Words>
INLINE void copy_run(const Matrix& from, int64_t row, int64_t column, int64_t count, float* words) {
  auto* to = reinterpret_cast<typename Words::Element*>(words);
  from.each(row, column, count, [to](int64_t i, Vec v) { store(to + i, v); });
}

// Calls put(i, words) along a run of columns. The words hold row `row` or, as pairs, it and the next that exists.
template <class Words, class Put>
INLINE void each_across(const Matrix& from, int64_t row, int64_t rows, int64_t column, int64_t count, Put put) {
  if constexpr (Words::kPerWord == 1) from.each(row, column, count, put);
  else if (row + 1 == rows) from.each(row, column, count, [=](int64_t i, Vec v) { put(i, pair(v, Vec{})); });
  else
    with_dtype(from.dtype, [&](auto tag) {
      const auto *first = from.at<decltype(tag)>(row, column), *second = first + from.row_stride;
      auto join = [](Vec a, Vec b) {
        return std::is_same_v<decltype(tag), BFloat16> ? (Vec)((Bits)a >> 16 | (Bits)b) : pair(a, b);
      };
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) put(i, join(load(first + i), load(second + i)));
      if (i < count) put(i, join(load_some(first + i, count - i), load_some(second + i, count - i)));
    });
}

// Packs kLanes columns of a panel from lines of words, 16 bytes of each at a time. `Widen` splits pairs into floats.
template <bool Widen>
void transpose(const char* const (&from)[kLanes], int64_t steps, float* panel, Lookahead& lookahead) {
  const char* lines[kLanes];  // a local copy, which the stores below cannot alias
  std::copy(from, from + kLanes, lines);
  auto [address, pace] = lookahead;
  for (int64_t k = 0; k < steps; k += Widen ? 8 : 4) {
    for (int i = 0; pace && i < kLanes / 4; ++i, address += pace) prefetch(address);
    Vec words[4];
    load_transposed(lines, k * (Widen ? 2 : 4), words);
    for (int j = 0; j < 4; ++j) {
      if constexpr (!Widen) store(panel + (k + j) * kPanel, words[j]);
      else {
        store(panel + (k + 2 * j) * kPanel, first_of(words[j]));
        store(panel + (k + 2 * j + 1) * kPanel, second_of(words[j]));
      }
    }
  }
  lookahead.address = address;
}

// Packs a panel whose columns are `count` rows of `weight`, from `depth` elements of each. Spare columns repeat the last.
template <class Words>
void pack_rows(const Matrix& weight, int64_t first, int64_t count, int64_t k, int64_t depth, float* panel,
               Lookahead& lookahead) {
  const bool direct = weight.column_stride == 1 && weight.dtype != kFloat16 && depth % 8 == 0;
  const bool widen = direct && weight.dtype == kBFloat16 && Words::kPerWord == 1;
  alignas(64) float copies[kLanes][kDepth];
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    const char* lines[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t row = first + std::min(column + i, count - 1);
      const void* line = copies[i];
      if (!direct) copy_run<Words>(weight, row, k, depth, copies[i]);
      else if (weight.dtype == kFloat32) line = weight.at<float>(row, k);
      else line = weight.at<BFloat16>(row, k);
      lines[i] = static_cast<const char*>(line);
    }
    (widen ? transpose<true> : transpose<false>)(lines, ceil_div(depth, Words::kPerWord), panel + column, lookahead);
  }
}

// Packs consecutive panels from a b whose rows are contiguous. Spare columns are 0.
template <class Words>
void pack_columns(const Matrix& b, int64_t first, int64_t count, int64_t k, int64_t depth, float* panels) {
  const int64_t steps = ceil_div(depth, Words::kPerWord);
  for (int64_t step = 0, row = k; row < k + depth; ++step, row += Words::kPerWord) {
    auto put = [=](int64_t i, Vec v) { store(panels + (i / kPanel * steps + step) * kPanel + i % kPanel, v); };
    with_dtype(b.dtype, [&](auto tag) {
      for (int i = 0; i < Words::kPerWord; ++i)
        prefetch_run(b.at<decltype(tag)>(row, first), (6 * Words::kPerWord + i) * b.row_stride, count);
    });
    each_across<Words>(b, row, k + depth, first, count, put);
    for (int64_t i = round_up(count, kLanes); i % kPanel; i += kLanes) put(i, Vec{});
  }
}

template <class Words>
bool is_words(const Matrix& a) {
  return Words::kPerWord == 1 && a.dtype == kFloat32;
}

// All of `a` as words, along whichever of its axes is contiguous. They last until this thread's next call.
template <class Words>
Matrix as_words(const Matrix& a, int64_t rows, int64_t depth) {
  if (is_words<Words>(a)) return a;
  const bool transposed = a.column_stride != 1 && a.row_stride == 1;
  const int64_t steps = ceil_div(depth, Words::kPerWord), lines = transposed ? steps : rows;
  const int64_t stride = round_up(transposed ? rows : steps, kLine) + kLine;  // no power of two, which caches dislike
  thread_local std::vector<Vec> space;
  space.resize(std::max<size_t>(space.size(), lines * stride / kLanes));
  float* words = reinterpret_cast<float*>(space.data());
  const Matrix columns{a.data, nullptr, a.column_stride, 1, a.dtype};
  parallel_for(lines, ceil_div(1 << 15, stride), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      float* to = words + line * stride;
      auto put = [to](int64_t i, Vec v) { store(to + i, v); };
      if (transposed) each_across<Words>(columns, line * Words::kPerWord, depth, 0, rows, put);
      else copy_run<Words>(a, line, 0, depth, to);
    }
  });
  return {words, nullptr, transposed ? 1 : stride, transposed ? stride : 1, kFloat32};
}

}  // namespace ragged
