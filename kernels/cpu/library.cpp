// The entry points that library.py calls through ctypes.
//
// Python packs each kernel call into a KernelCall, and `run_calls` runs an array of them. An eager
// call is an array of one, and a recorded step is an array of all the step's calls.
#include <new>
#include <string_view>

#include "kernel.h"

// A kernel and the bytes of its arguments struct. Its size is _CALL_BYTES in library.py.
struct KernelCall {
  void (*kernel)(ThreadPool&, const void* arguments);
  uint64_t arguments[15];
};

// The result of `run_calls`. library.py turns each failure into an exception.
enum Status : int { kOk = 0, kOutOfMemory = 1, kRankLost = 2 };

#pragma GCC visibility push(default)
extern "C" {

ThreadPool* pool_create(int num_threads) { return new ThreadPool(num_threads); }

void pool_pin_helper(ThreadPool* pool, int helper, int cpu) { pool->pin_helper(helper, cpu); }

void pool_destroy(ThreadPool* pool) { delete pool; }

// Runs `calls` [count] in order, and stops at the first one that fails.
Status run_calls(ThreadPool* pool, const KernelCall* calls, int64_t count) {
  try {
    for (const KernelCall* call = calls; call < calls + count; ++call)
      call->kernel(*pool, call->arguments);
    return kOk;
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  } catch (const RankLost&) {
    return kRankLost;
  }
}

// Whether this processor can run the named build. Call it only in the portable build, because in
// another build this function may itself use instructions that the processor lacks.
bool processor_supports(const char* instruction_set) {
  const std::string_view name = instruction_set;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
#if defined(NANOSERVE_HAS_AVX512_BF16)
  if (name == "avx512_bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
#endif
  return name == "portable";
}

}  // extern "C"
#pragma GCC visibility pop
