// Finds out at run time which builds of the kernels this processor can run.
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace {

#if defined(__x86_64__)
bool has_extensions_of(std::string_view build) {
  // The built-in also checks that the operating system saves the vector registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  // Not every compiler's built-in knows the two newer extensions, so they are read from CPUID.
  constexpr unsigned kAvxVnniBit = 1 << 4;
  constexpr unsigned kAvx512Bf16Bit = 1 << 5;
  unsigned newer = 0;
  unsigned unused;
  __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);

  if (build == "avx2") return avx2;
  if (build == "avx_vnni") return avx2 && (newer & kAvxVnniBit);
  if (build == "avx512") return avx512;
  return build == "avx512_bf16" && avx512 && (newer & kAvx512Bf16Bit);
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_extensions_of(std::string_view build) {
  return build == "neon_dotprod" && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
}
#elif defined(__aarch64__) && defined(__APPLE__)
// Every Mac with an Arm processor has the dot product.
bool has_extensions_of(std::string_view build) { return build == "neon_dotprod"; }
#else
bool has_extensions_of(std::string_view) { return false; }
#endif

}  // namespace

// Only the portable build has this function, because in another build it might itself use
// instructions that the processor lacks.
extern "C" [[gnu::visibility("default")]] bool processor_supports(const char* build) {
  return std::string_view(build) == "portable" || has_extensions_of(build);
}
