// The entry points that library.py calls through ctypes.
//
// `run_calls` runs kernel calls that lie one after another in memory. An eager call is one of them,
// and a recorded step is all the step's calls.
#include <new>

#include "kernel.h"

// The start of a call. It is _CALL_HEADER in library.py. The kernel's argument block follows it,
// and then the items of the block's lists.
struct CallHeader {
  const Kernel* kernel;
  int32_t block_bytes;
  int32_t list_bytes;
};

// The result of `run_calls`. library.py turns each failure into an exception.
enum Status : int { kOk = 0, kOutOfMemory = 1, kRankLost = 2, kWrongBlockSize = 3 };

#pragma GCC visibility push(default)
extern "C" {

ThreadPool* pool_create(int num_threads) { return new ThreadPool(num_threads); }

void pool_pin_helper(ThreadPool* pool, int helper, int cpu) { pool->pin_helper(helper, cpu); }

int64_t pool_reset_max_tasks(ThreadPool* pool) { return pool->reset_max_tasks(); }

void pool_destroy(ThreadPool* pool) { delete pool; }

bool prefers_winograd() { return Isa::prefers_winograd(); }

const char* describe_arguments(const Kernel* kernel) { return kernel->description.c_str(); }

// Runs the calls in `calls` [num_bytes] in order, and stops at the first one that fails.
Status run_calls(ThreadPool* pool, const char* calls, int64_t num_bytes) {
  try {
    for (const char* call = calls; call < calls + num_bytes;) {
      const auto header = read<CallHeader>(call);
      if (header.block_bytes != header.kernel->block_bytes) return kWrongBlockSize;
      pool->scratch.reset();
      header.kernel->run(*pool, call + sizeof header);
      call += sizeof header + header.block_bytes + header.list_bytes;
    }
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const RankLost&) {
    return kRankLost;
  }
}

}  // extern "C"
#pragma GCC visibility pop
