#include "runtime.h"

#include <sys/mman.h>

namespace ragged {

EXPORT void set_threads(const Threads* pool) { threads = *pool; }

// A fresh tensor costs a page fault every 4 KiB, which is dearer than filling it. Huge pages take one every 2 MiB.
EXPORT void advise_huge_pages([[maybe_unused]] uintptr_t start, [[maybe_unused]] uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t first = (start + kHuge - 1) / kHuge * kHuge, last = (start + bytes) / kHuge * kHuge;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace ragged
