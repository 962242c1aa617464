// out = a @ b with float32 sums, from floats or from pairs of bfloat16.
// It serves the projection and both matmuls of its backward.
//
// Columns of b lie in the lanes and elements of a are broadcast, so every result is one chain of multiply-adds in a
// fixed order: its bits do not depend on the shapes around it, or on how the work is split over threads.
// b is packed a cache-sized piece at a time, never whole.
#include "packing.h"

namespace ragged {
namespace {

// out (+)= a @ panel, for Rows rows and one packed panel of [depth, kPanel].
template <class Words, int Rows>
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
      const Vec broadcast = splat_word(a + row * row_stride + k * depth_stride);
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Words::multiply_add(broadcast, b[v], sums[row][v]);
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

template <class Words>
constexpr decltype(&multiply<Words, 1>) kMultiply[] = {multiply<Words, 1>, multiply<Words, 2>, multiply<Words, 3>,
                                                       multiply<Words, 4>, multiply<Words, 5>, multiply<Words, 6>};

float* packing_space() {
  thread_local std::vector<Vec> space(kStripe * kDepth / kLanes);
  return reinterpret_cast<float*>(space.data());
}

struct Operands {
  Matrix a, b, out;  // out is float32, with unit column stride
  int64_t rows, columns, depth, accumulate;
  int64_t in_pairs;  // b is bfloat16, and a is rounded to it
};

template <class Words>
struct Product : Operands {  // whose a is `as_words`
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
        kMultiply<Words>[height - 1](group, row_stride, depth_stride, panels + done * steps, steps, into, stride, add,
                                     lookahead);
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

  // A few rows wait for memory, so a weight is multiplied as it arrives, with no packing. The chains are the same.
  template <int Rows>
  void stream(int64_t row, int64_t first_column, int64_t end_column) const {
    const int64_t steps = depth / Words::kPerWord, stride = b.column_stride * sizeof(typename Words::Element);
    const float* x = a.at<float>(row);
    for (int64_t column = first_column; column < end_column; column += kLanes) {
      const char* lines[kLanes];
      for (int i = 0; i < kLanes; ++i) lines[i] = static_cast<const char*>(b.data) + (column + i) * stride;
      uintptr_t next = reinterpret_cast<uintptr_t>(lines[0]) + kLanes * stride;
      for (int64_t k = 0; k < steps; k += kDepth) {
        Vec sums[Rows] = {};
        for (int64_t step = k; step < std::min(k + kDepth, steps); step += 4) {
          for (int i = 0; i < kLanes / 4; ++i, next += 64) __builtin_prefetch(reinterpret_cast<const void*>(next));
          Vec words[4];
          load_transposed(lines, 4 * step, words);
          for (int j = 0; j < 4; ++j)
            for (int i = 0; i < Rows; ++i)
              sums[i] = Words::multiply_add(splat_word(x + i * a.row_stride + step + j), words[j], sums[i]);
        }
        for (int i = 0; i < Rows; ++i) {
          float* to = out.at<float>(row + i, column);
          store(to, accumulate || k ? load(to) + sums[i] : sums[i]);
        }
      }
    }
  }

  void compute(int64_t first_row, int64_t end_row, int64_t first_column, int64_t end_column) const {
    constexpr decltype(&Product::stream<1>) kStream[] = {&Product::stream<1>, &Product::stream<2>, &Product::stream<3>,
                                                         &Product::stream<4>};
    const bool are_words = b.dtype == (Words::kPerWord == 1 ? kFloat32 : kBFloat16) && b.row_stride == 1;
    if (end_row - first_row <= 4 && are_words && a.column_stride == 1 && depth % 8 == 0) {
      const int64_t whole = first_column + (end_column - first_column) / kLanes * kLanes;
      (this->*kStream[end_row - first_row - 1])(first_row, std::exchange(first_column, whole), whole);
    }
    if (first_column < end_column) in_panels(first_row, end_row, first_column, end_column);
  }

  void in_panels(int64_t first_row, int64_t end_row, int64_t first_column, int64_t end_column) const {
    const int64_t height = end_row - first_row, groups = ceil_div(height, kRows), span = end_column - first_column;
    const bool transposed = b.column_stride != 1;
    const Matrix weight{b.data, nullptr, b.column_stride, b.row_stride, b.dtype};
    const int64_t widest = 2 * depth <= kDepth * Words::kPerWord ? 2 * kStripe : kStripe;  // shallow panels are smaller
    // With few rows a packed panel is hardly reused, and is best used at once, from L1.
    const int64_t stripe =
        transposed && groups <= 4 ? kPanel : round_up(ceil_div(span, ceil_div(span, widest)), kPanel);
    float* panels = packing_space();
    for (int64_t column = first_column; column < end_column; column += stripe) {
      const int64_t width = std::min(stripe, end_column - column);
      Lookahead lookahead;
      if (transposed && weight.column_stride == 1 && groups <= 32) {  // the next stripe's rows, spread over this stripe
        const int64_t size = b.dtype == kFloat32 ? 4 : 2, bytes_a_step = kPanel * size * Words::kPerWord;
        lookahead.address = reinterpret_cast<uintptr_t>(b.data) + (column + stripe) * weight.row_stride * size;
        lookahead.pace = ceil_div(bytes_a_step * 64, groups * 64 + bytes_a_step);
      }
      for (int64_t k = 0; k < depth; k += kDepth * Words::kPerWord) {
        const int64_t run = std::min(kDepth * Words::kPerWord, depth - k), steps = ceil_div(run, Words::kPerWord);
        if (!transposed) pack_columns<Words>(b, column, width, k, run, panels);
        for (int64_t done = 0; transposed && done < width; done += kPanel)
          pack_rows<Words>(weight, column + done, std::min(kPanel, width - done), k, run, panels + done * steps,
                           lookahead);
        for (int64_t group = 0; group < groups; ++group) {  // of even heights: a short group would wait on its chains
          const int64_t begin = height * group / groups, end = height * (group + 1) / groups;
          multiply_stripe(first_row + begin, end - begin, column, width, k / Words::kPerWord, steps, panels, lookahead);
        }
      }
    }
  }
};

constexpr int64_t kWorthAThread = 1 << 17;  // multiply-adds

template <class Words>
void run_band(const Operands& operands) {
  Product<Words> product{operands};
  product.a = as_words<Words>(operands.a, operands.rows, operands.depth);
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

// A thread keeps its copy of a for the next call, so it copies only a band of rows at a time.
template <class Words>
void run_product(const Operands& whole) {
  constexpr int64_t kBandWords = 1 << 20;
  const int64_t steps = ceil_div(whole.depth, Words::kPerWord) + kLine;
  const int64_t height = is_words<Words>(whole.a) ? whole.rows : std::max<int64_t>(kBandWords / steps, 16 * kRows);
  for (int64_t row = 0; row < whole.rows; row += height) {
    Operands band = whole;
    band.a = whole.a.from_row(row), band.out = whole.out.from_row(row), band.rows = std::min(height, whole.rows - row);
    run_band<Words>(band);
  }
}

template <class Words>
void run_dots(const Matrix* hidden, const Matrix* weight, float* out, int64_t count, int64_t depth) {
  parallel_for(count, ceil_div(kWorthAThread / 8, depth), [&](int64_t begin, int64_t end) {
    float* panel = packing_space();
    Lookahead none;
    for (int64_t first = begin, run; first < end; first += run) {
      for (run = 1; run < kPanel && first + run < end && hidden->index[first + run] == hidden->index[first];) ++run;
      alignas(64) float sums[kPanel], row[kDepth];
      for (int64_t k = 0; k < depth; k += kDepth * Words::kPerWord) {
        const int64_t length = std::min(kDepth * Words::kPerWord, depth - k);
        copy_run<Words>(*hidden, first, k, length, row);
        pack_rows<Words>(*weight, first, run, k, length, panel, none);
        multiply<Words, 1>(row, 0, 1, panel, ceil_div(length, Words::kPerWord), sums, 0, k, none);
      }
      std::copy_n(sums, run, out + first);
    }
  });
}

}  // namespace

EXPORT void matmul(const void* arguments) {
  const Operands& operands = *static_cast<const Operands*>(arguments);
  (operands.in_pairs ? run_product<Pairs> : run_product<Floats>)(operands);
}

// out[i] = row i of a . row i of b, each by way of its index. The chains are matmul's, and so the bits.
EXPORT void dots(const void* arguments) {
  const Operands& o = *static_cast<const Operands*>(arguments);
  (o.in_pairs ? run_dots<Pairs> : run_dots<Floats>)(&o.a, &o.b, o.out.at<float>(0), o.rows, o.depth);
}

}  // namespace ragged
