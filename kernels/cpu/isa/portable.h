// The traits of an instruction set. Each has a default that works on any processor, unless a
// constant says whether the instruction set has it.
#pragma once

#include "vectors.h"

// An instruction set derives from this, and redefines what it can do better.
struct Portable {
  static constexpr int kRegisters = 16;  // The number of vector registers.

  // Tile shapes. A tile has at most this many rows, and is as wide as the registers allow.
  static constexpr int kFloatTileRows = 6;
  static constexpr int kInt8TileRows = 3;
  static constexpr int kAttentionTileRows = 6;
  // The registers that a step needs for its own use, besides the sums and the weights. The portable
  // code needs more than these, but narrower tiles would cost it more than its spills do.
  static constexpr int kFloatSpareRegisters = 2;
  static constexpr int kInt8SpareRegisters = 2;
  // How far ahead a stream of weights is prefetched, to cover the latency of memory.
  static constexpr int64_t kPrefetchBytes = 512;

  // Whether the instruction set has `dot_bf16`. If not, bf16 is widened and multiplied as float.
  static constexpr bool kHasBf16Dot = false;
  // This is added to each int8 weight when it is packed. It is 128 if `dot_int8` takes unsigned
  // weights, and 0 if it takes signed ones.
  static constexpr int kWeightOffset = 128;
  // Whether `dot_int8` needs |x[0]| + |x[1]| <= 128 for each pair of neighbouring activations.
  static constexpr bool kLimitsPairSums = false;
  // Whether the instruction set has `dot_int8_narrow`, which is then faster than `dot_int8`.
  static constexpr bool kHasNarrowDot = false;
  // Whether the build has the microkernel of matmul/winograd_microkernel.h.
  static constexpr bool kHasWinograd = false;

  // Whether that microkernel is the faster one on this processor.
  static bool prefers_winograd() { return false; }

  // Returns a * b + c, fused where the instruction set can.
  static Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

  // Returns sum + a * b for the inner loop of a tile, rounded as `multiply_add` rounds it.
  static Vec add_product(Vec sum, Vec a, Vec b) { return a * b + sum; }

  // Adds to each lane of `sums` the dot product of that lane's two bf16 in `a` and in `b`.
  static Vec dot_bf16(Vec sums, Words a, Words b);

  // An instruction set with `dot_bf16` has this too. It returns 2^x, for a result that is rounded
  // to bf16. It is exactly 1 at 0, and 0 at -infinity.
  static Vec coarse_exp2(Vec x);

  // Returns the value that an integer sum starts from.
  static Ints zero_sums() { return Ints{}; }

  // Adds to each lane of `sums` the dot product of that lane's four bytes in `weights` and
  // `activations` [4]. The even bytes and the odd bytes are each multiplied in 16 bits.
  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const Ints x = splat_bytes(activations);
    using Int16s = int16_t __attribute__((vector_size(4 * kLanes)));
    using Uint16s = uint16_t __attribute__((vector_size(4 * kLanes)));
    const Ints even = Ints(Int16s(Uint16s(weights) & 255) * (Int16s(Uint16s(x) << 8) >> 8));
    const Ints odd = Ints(Int16s(Uint16s(weights) >> 8) * (Int16s(x) >> 8));
    sums += (even >> 16) + (Ints(Words(even) << 16) >> 16);
    return sums + (odd >> 16) + (Ints(Words(odd) << 16) >> 16);
  }

  // Does what `dot_int8` does, but keeps each lane as two sums of 16 bits, which must not overflow.
  // `x` has the activations in every lane. `widen_sums` adds up the two.
  static Ints dot_int8_narrow(Ints sums, Ints weights, Ints x);
  static Ints widen_sums(Ints sums);

  // Puts `bytes` [16] in every 16 bytes of a vector.
  static Words load_byte_table(const uint8_t* bytes) {
    Words table{};
    for (int lane = 0; lane < kLanes; ++lane) table[lane] = read<uint32_t>(bytes + lane % 4 * 4);
    return table;
  }

  // Replaces each byte of `indices`, which is below 16, with that byte of a `load_byte_table`.
  static Words look_up(Words table, Words indices) {
    using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
    Bytes found{};
    for (int i = 0; i < 4 * kLanes; ++i) found[i] = Bytes(table)[Bytes(indices)[i]];
    return Words(found);
  }

  // Loads the first or the second bf16 of each of `pairs` [kLanes, 2] as floats.
  static Vec widen_half_of_pairs(const BFloat16* pairs, bool second) {
    // This makes the compiler load the pairs again, because no register is free to keep them.
    if (second) asm volatile("" ::: "memory");
    return Vec(second ? read<Words>(pairs) & 0xffff0000 : read<Words>(pairs) << 16);
  }

  // These move the first `count` lanes, which are fewer than all. They go through an array, because
  // GCC keeps a vector on the stack throughout a function that indexes it with a variable.
  static Vec load_first(const float* from, int count, float padding) {
    float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : padding;
    return read<Vec>(lanes);
  }

  static void store_first(float* to, Vec v, int count) {
    float lanes[kLanes];
    write(lanes, v);
    for (int i = 0; i < count; ++i) to[i] = lanes[i];
  }

  // These load `from` [kLanes] as floats.
  static Vec widen_float16(const Float16* from) {
    const Words bits = __builtin_convertvector(read<Shorts>(from), Words);
    // The multiplication corrects the exponent's bias, and also works for subnormal numbers.
    const Vec magnitude = Vec((bits & 0x7fff) << 13) * 0x1p112f;
    const Words not_finite = Words(magnitude >= 65536.f) & 0x7f800000;
    return Vec(Words(magnitude) | not_finite | ((bits & 0x8000) << 16));
  }

  static Vec widen_int8(const int8_t* from) {
    Ints values{};
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane];
    return __builtin_convertvector(values, Vec);
  }

  // These round to nearest, with ties to even.
  static Shorts narrow_to_bf16(Vec v) {
    constexpr uint32_t kNanBits = 0x7fc0;
    const Words rounded = (Words(v) + 0x7fff + ((Words(v) >> 16) & 1)) >> 16;
    return __builtin_convertvector(v == v ? rounded : Words{} + kNanBits, Shorts);
  }

  static Shorts narrow_to_float16(Vec v) {
    constexpr uint32_t kInfinityBits = 0x7c00;
    constexpr uint32_t kNanBits = 0x7e00;
    const Words magnitude = Words(v) & 0x7fffffff;
    const Words normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Adding 0.5 rounds to a multiple of 2^-24, the spacing of float16's subnormal numbers.
    const Words subnormal = Words(Vec(magnitude) + 0.5f) - Words(splat(0.5f));
    Words bits = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
    bits = Vec(magnitude) >= 65520.f ? Words{} + kInfinityBits : bits;
    bits = v == v ? bits : Words{} + kNanBits;
    return __builtin_convertvector(bits | ((Words(v) >> 16) & 0x8000), Shorts);
  }

  // Writes the lowest byte of each lane to `to` [kLanes].
  static void store_low_bytes(int8_t* to, Words v) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    write(to, __builtin_convertvector(v, Bytes));
  }

  // Whether any lane of a comparison's result is true.
  static bool any(Ints mask) {
    int32_t found = 0;
    for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
    return found != 0;
  }
};
