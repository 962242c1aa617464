// out = a @ b in float32, where b may be narrow. It serves the projection and both matmuls of its backward.
//
// Columns of b lie in the lanes and elements of a are broadcast, so every result is one chain of multiply-adds in a
// fixed order: its bits do not depend on the shapes around it, or on how the work is split over threads.
// b is widened a cache-sized piece at a time, never whole.
#include <type_traits>
#include <vector>

#include "runtime.h"

namespace ragged {
namespace {

constexpr int kRows = 6, kVectors = kRegisters / 8;  // the accumulators, which fill three quarters of the registers
constexpr int64_t kPanel = kVectors * kLanes;        // the columns that they cover
constexpr int64_t kDepth = 256;                      // the length of a chain; kRows of a then stay in L1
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

// out (+)= a @ panel, for Rows rows and one packed panel of [depth, kPanel].
template <int Rows>
void multiply(const float* a, int64_t row_stride, int64_t depth_stride, const float* panel, int64_t depth, float* out,
              int64_t out_stride, bool accumulate, Lookahead& lookahead) {
  for (int row = 0; row < Rows; ++row)
    for (int64_t i = 0; i < kPanel; i += kLine) __builtin_prefetch(out + row * out_stride + i);
  Vec sums[Rows][kVectors] = {};
  auto [address, pace] = lookahead;
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, address += pace) {
    if (pace) prefetch(address);
    Vec b[kVectors];
    for (int v = 0; v < kVectors; ++v) b[v] = load(panel + k * kPanel + v * kLanes);
    for (int row = 0; row < Rows; ++row) {
      const Vec broadcast = splat(a[row * row_stride + k * depth_stride]);
      for (int v = 0; v < kVectors; ++v) sums[row][v] = fma(broadcast, b[v], sums[row][v]);
    }
  }
  lookahead.address = address;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* to = out + row * out_stride + v * kLanes;
      store(to, accumulate ? load(to) + sums[row][v] : sums[row][v]);
    }
}

constexpr decltype(&multiply<1>) kMultiply[] = {nullptr,     multiply<1>, multiply<2>, multiply<3>,
                                                multiply<4>, multiply<5>, multiply<6>};

// Packs kLanes columns of a panel from lines of consecutive float32 or bfloat16 elements, 16 bytes of each at a time.
template <class T>
void transpose(const char* const (&from)[kLanes], int64_t depth, float* panel, Lookahead& lookahead) {
  const char* lines[kLanes];  // a local copy, which the stores below cannot alias
  std::copy(from, from + kLanes, lines);
  auto [address, pace] = lookahead;
  for (int64_t k = 0; k < depth; k += 16 / sizeof(T)) {
    for (int i = 0; pace && i < kLanes / 4; ++i, address += pace) prefetch(address);
    Vec words[4];
    load_transposed(lines, k * sizeof(T), words);
    for (int j = 0; j < 4; ++j) {
      if constexpr (std::is_same_v<T, float>) store(panel + (k + j) * kPanel, words[j]);
      else {
        store(panel + (k + 2 * j) * kPanel, (Vec)((Bits)words[j] << 16));
        store(panel + (k + 2 * j + 1) * kPanel, (Vec)((Bits)words[j] & 0xffff0000));
      }
    }
  }
  lookahead.address = address;
}

// Packs a panel whose columns are `count` rows of `weight`. Spare columns repeat the last.
void pack_rows(const Matrix& weight, int64_t first, int64_t count, int64_t k, int64_t depth, float* panel,
               Lookahead& lookahead) {
  const bool direct = weight.column_stride == 1 && weight.dtype != kFloat16 && depth % 8 == 0;
  alignas(64) float widened[kLanes][kDepth];
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    const char* lines[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t row = first + std::min(column + i, count - 1);
      const void* line = widened[i];
      if (!direct) weight.widen(row, k, depth, widened[i]);
      else if (weight.dtype == kFloat32) line = weight.at<float>(row, k);
      else line = weight.at<BFloat16>(row, k);
      lines[i] = static_cast<const char*>(line);
    }
    (direct && weight.dtype == kBFloat16 ? transpose<BFloat16> : transpose<float>)(lines, depth, panel + column,
                                                                                   lookahead);
  }
}

// Packs consecutive panels from a b whose rows are contiguous. Spare columns are 0.
void pack_columns(const Matrix& b, int64_t first, int64_t count, int64_t k, int64_t depth, float* panels) {
  for (int64_t step = 0; step < depth; ++step) {
    auto put = [=](int64_t i, Vec v) { store(panels + (i / kPanel * kDepth + step) * kPanel + i % kPanel, v); };
    with_dtype(b.dtype, [&](auto tag) { prefetch_run(b.at<decltype(tag)>(k + step, first), 6 * b.row_stride, count); });
    b.each(k + step, first, count, put);
    for (int64_t i = round_up(count, kLanes); i % kPanel; i += kLanes) put(i, Vec{});
  }
}

float* packing_space() {
  thread_local std::vector<Vec> space(kStripe * kDepth / kLanes);
  return reinterpret_cast<float*>(space.data());
}

struct Product {
  Matrix a, b, out;  // a and out are float32, and out has unit column stride
  int64_t rows, columns, depth, accumulate;

  // One group of rows times a stripe of packed panels.
  void multiply_stripe(int64_t row, int height, int64_t column, int64_t width, int64_t k, int64_t steps,
                       const float* panels, Lookahead& lookahead) const {
    const float* group = a.at<float>(row, k);
    int64_t row_stride = a.row_stride, depth_stride = a.column_stride;
    alignas(64) float gathered[kDepth][8];
    if (depth_stride != 1) {  // a is transposed, and would take a cache line for each step
      const bool adjacent = row_stride == 1 && row + 8 <= rows;
      for (int64_t step = 0; step < steps; ++step) {
        const float* from = group + step * depth_stride;
        prefetch_run(from, 4 * kRows, 1);
        if (adjacent) std::memcpy(gathered[step], from, sizeof gathered[step]);
        else
          for (int i = 0; i < height; ++i) gathered[step][i] = from[i * row_stride];
      }
      group = gathered[0], row_stride = 1, depth_stride = 8;
    }
    const bool add = accumulate || k;
    for (int64_t done = 0; done < width; done += kPanel) {
      float* to = out.at<float>(row, column + done);
      auto run = [&](float* into, int64_t stride) {
        kMultiply[height](group, row_stride, depth_stride, panels + done * kDepth, steps, into, stride, add, lookahead);
      };
      if (width - done >= kPanel) {
        run(to, out.row_stride);
        continue;
      }
      float edge[kRows][kPanel] = {};
      for (int i = 0; add && i < height; ++i) std::copy_n(to + i * out.row_stride, width - done, edge[i]);
      run(edge[0], kPanel);
      for (int i = 0; i < height; ++i) std::copy_n(edge[i], width - done, to + i * out.row_stride);
    }
  }

  void compute(int64_t first_row, int64_t end_row, int64_t first_column, int64_t end_column) const {
    const int64_t height = end_row - first_row, groups = ceil_div(height, kRows), span = end_column - first_column;
    const bool transposed = b.column_stride != 1;
    const Matrix weight{b.data, nullptr, b.column_stride, b.row_stride, b.dtype};
    // With few rows a packed panel is hardly reused, and is best used at once, from L1.
    const int64_t stripe =
        transposed && groups <= 4 ? kPanel : round_up(ceil_div(span, ceil_div(span, kStripe)), kPanel);
    float* panels = packing_space();
    for (int64_t column = first_column; column < end_column; column += stripe) {
      const int64_t width = std::min(stripe, end_column - column);
      Lookahead lookahead;
      if (transposed && weight.column_stride == 1 && groups <= 32) {  // the next stripe's rows, spread over this stripe
        const int64_t size = b.dtype == kFloat32 ? 4 : 2, bytes_a_step = kPanel * size;
        lookahead.address = reinterpret_cast<uintptr_t>(b.data) + (column + stripe) * weight.row_stride * size;
        lookahead.pace = ceil_div(bytes_a_step * 64, groups * 64 + bytes_a_step);
      }
      for (int64_t k = 0; k < depth; k += kDepth) {
        const int64_t steps = std::min(kDepth, depth - k);
        if (!transposed) pack_columns(b, column, width, k, steps, panels);
        for (int64_t done = 0; transposed && done < width; done += kPanel)
          pack_rows(weight, column + done, std::min(kPanel, width - done), k, steps, panels + done * kDepth, lookahead);
        for (int64_t group = 0; group < groups; ++group) {  // of even heights: a short group would wait on its chains
          const int64_t begin = height * group / groups, end = height * (group + 1) / groups;
          multiply_stripe(first_row + begin, end - begin, column, width, k, steps, panels, lookahead);
        }
      }
    }
  }
};

constexpr int64_t kWorthAThread = 1 << 17;  // multiply-adds

}  // namespace

EXPORT void matmul(const void* arguments) {
  const Product& product = *static_cast<const Product*>(arguments);
  // Threads split the columns, and the rows too once a thread's share of columns would be narrower than half a stripe.
  const int64_t parts =
      std::clamp(product.rows * product.columns * product.depth / kWorthAThread, int64_t{1}, thread_count());
  int64_t across = parts;
  while (across > 1 && (parts % across || product.columns / across < kStripe / 2)) --across;
  const int64_t down = parts / across, panels = ceil_div(product.columns, kPanel);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      auto row = [&](int64_t i) { return product.rows * i / down; };
      auto column = [&](int64_t j) { return std::min(panels * j / across * kPanel, product.columns); };
      const int64_t i = part / across, j = part % across;
      if (row(i) < row(i + 1) && column(j) < column(j + 1))
        product.compute(row(i), row(i + 1), column(j), column(j + 1));
    }
  });
}

// out[i] = row i of `hidden` . row i of `weight`, each by way of its index. The chains are matmul's, and so the bits.
EXPORT void dots(const Matrix* hidden, const Matrix* weight, float* out, int64_t count, int64_t depth) {
  parallel_for(count, ceil_div(kWorthAThread / 8, depth), [&](int64_t begin, int64_t end) {
    float* panel = packing_space();
    Lookahead none;
    for (int64_t first = begin, run; first < end; first += run) {
      for (run = 1; run < kPanel && first + run < end && hidden->index[first + run] == hidden->index[first];) ++run;
      alignas(64) float sums[kPanel], row[kDepth];
      for (int64_t k = 0; k < depth; k += kDepth) {
        const int64_t steps = std::min(kDepth, depth - k);
        hidden->widen(first, k, steps, row);
        pack_rows(*weight, first, run, k, steps, panel, none);
        multiply<1>(row, 0, 1, panel, steps, sums, 0, k, none);
      }
      std::copy_n(sums, run, out + first);
    }
  });
}

}  // namespace ragged
