// Usage: limits THREADS
//
// Prints three figures for that many threads together: bytes read from memory per second, and
// multiply-adds per second for 16-bit weights and for int8. The products use the same instructions
// as our kernels, on operands that stay in registers or in the L1 cache.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "../../kernels/cpu/kernel.h"

// Runs `body(thread)`, which does `work` units of work, on each thread. Returns the units per
// second of all the threads together, as the median of five runs.
template <class Body>
double rate(int threads, double work, Body body) {
  using Clock = std::chrono::steady_clock;
  double rates[5] = {};
  for (double& total : rates) {
    std::vector<double> seconds(threads);
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread)
      running.emplace_back([&, thread] {
        const auto start = Clock::now();
        body(thread);
        seconds[thread] = std::chrono::duration<double>(Clock::now() - start).count();
      });
    for (std::thread& each : running) each.join();
    for (double each : seconds) total += work / each;
  }
  std::sort(rates, rates + 5);
  return rates[2];
}

// Returns `v`, but keeps the compiler from knowing its value or from optimizing it away.
template <class V>
V hide(V v) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(v));
#else
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Each thread reads `Streams` ranges of memory at once. Processors differ in how many streams reach
// their full bandwidth, and in whether prefetching helps, so main() takes the best of several.
template <int Streams, bool Prefetches>
double bandwidth(int threads, const char* memory, int64_t bytes) {
  const int64_t length = bytes / threads / Streams / 4096 * 4096 - 4096 - 64;
  return rate(threads, length * Streams, [&](int thread) {
    Words sum{};
    for (int64_t i = 0; i < length; i += 64)
      unroll<Streams>([&](int stream) {
        const char* line = memory + (thread * Streams + stream) * length + i;
        if (Prefetches) prefetch(line + 1024);
        sum ^= read<Words>(line);
      });
    hide(sum);
  });
}

// Applies `step` to each of the sums, `rounds` times over.
template <class V, class Step, class... Sums>
[[gnu::flatten]] void repeat(int rounds, Step step, V factor, Sums... sums) {
  for (int round = 0; round < rounds; ++round)
    ((factor = hide(factor), sums = hide(step(sums, factor))), ...);
}

// `step` does `terms` multiply-adds in each lane. Twelve independent sums are enough to hide the
// instruction's latency, and still fit in the registers of every instruction set.
template <class V, class Step>
double multiply_rate(int threads, int terms, Step step) {
  constexpr int kRounds = 10'000'000;
  return rate(threads, 12. * kRounds * kLanes * terms, [&](int) {
    const V zero{};
    repeat(kRounds, step, /*factor=*/zero, zero, zero, zero, zero, zero, zero, zero, zero, zero,
           zero, zero, zero);
  });
}

// `Operand` is the type in which the kernels multiply bf16 weights.
template <class Operand>
double float_multiply_rate(int threads) {
  if constexpr (std::is_same_v<Operand, BFloat16>) {
    return multiply_rate<Vec>(
        threads, 2, [](Vec sum, Vec x) { return Isa::dot_bf16(sum, Words(x), Words(x)); });
  } else {
    return multiply_rate<Vec>(threads, 1,
                              [](Vec sum, Vec x) { return Isa::add_product(sum, x, x); });
  }
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const int64_t bytes = int64_t{1} << 30;
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, bytes));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  const double float_rate = float_multiply_rate<LeftOperand<BFloat16>>(threads);
  // A tile reads each step's activations from memory too.
  static const int8_t activations[4] = {};
  const double int8_rate = multiply_rate<Ints>(
      threads, 4, [](Ints sum, Ints x) { return Isa::dot_int8(sum, x, activations); });
  const double reads = std::max({bandwidth<1, true>(threads, memory, bytes),
                                 bandwidth<4, true>(threads, memory, bytes),
                                 bandwidth<4, false>(threads, memory, bytes)});
  std::printf("%g %g %g\n", reads, float_rate, int8_rate);
}
