// A wide support of vocab/support.py, as a bitmask.
#include <atomic>

#include "runtime.h"

namespace ragged {

struct Support {
  const int64_t *ids, (*bounds)[2];
  Matrix bitmask;  // zeroed
  int64_t rows, vocab_size;
};

EXPORT bool support_call(const Support* support) {
  std::atomic<bool> is_valid = true;
  parallel_for(support->rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      uint32_t *words = support->bitmask.at<uint32_t>(row), repeated = 0;
      for (int64_t i = support->bounds[row][0]; i < support->bounds[row][1]; ++i) {
        const uint64_t id = support->ids[i];
        if (id >= uint64_t(support->vocab_size)) return is_valid.store(false);
        repeated |= words[id / 32] & 1u << id % 32;
        words[id / 32] |= 1u << id % 32;
      }
      if (repeated) return is_valid.store(false);
    }
  });
  return is_valid;
}

}  // namespace ragged
