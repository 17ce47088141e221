// The SIMD vector types, which are as wide as the build's instruction set allows.
//
// They are GCC's vector extensions. Operators work lane by lane. A cast between two vector types,
// such as `Words(v)`, keeps the bits, and __builtin_convertvector converts the values.
#pragma once

#include <cstdint>
#include <cstring>

// The number of floats in a vector.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // Comparisons also return this.
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

// A stored bfloat16.
struct BFloat16 {
  uint16_t bits;
};

// A stored IEEE float16.
struct Float16 {
  uint16_t bits;
};

// A stored FP8 number, with four bits of exponent and three of mantissa (e4m3).
struct Float8 {
  uint8_t bits;
};

// `read` and `write` copy a value's bytes, at any alignment and with no conversion.
template <class V>
inline V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Puts `x` in every lane. x - 0 is exact, so the compiler emits only the broadcast.
inline Vec splat(float x) { return x - Vec{}; }

// Puts `bytes` [4] in every lane.
inline Ints splat_bytes(const int8_t* bytes) { return Ints{} + read<int32_t>(bytes); }
