// The traits of 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "portable.h"

// What every 64-bit Arm processor has.
struct Neon : Portable {
  static constexpr int kRegisters = 32;
  static constexpr int kFloatTileRows = 5;
  static constexpr int kAttentionTileRows = 5;
  static constexpr int kFloatSpareRegisters = 4;
  static constexpr int kInt8SpareRegisters = 4;
  static constexpr int kWeightOffset = 0;  // Arm multiplies signed bytes by signed bytes.

  static Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
  static Vec add_product(Vec sum, Vec a, Vec b) { return multiply_add(a, b, sum); }

  // The sum of two products fits in 16 bits, because an activation is never -128.
  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const Ints x = splat_bytes(activations);
    const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(weights)), vget_low_s8(int8x16_t(x)));
    const int16x8_t high = vmull_high_s8(int8x16_t(weights), int8x16_t(x));
    return vpadalq_s16(sums, vpaddq_s16(low, high));
  }

  static Words look_up(Words table, Words indices) {
    return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
  }

  static Vec widen_float16(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }

  static Vec widen_int8(const int8_t* from) {
    const int16x8_t shorts = vmovl_s8(vcreate_s8(read<uint32_t>(from)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
  }

  static Shorts narrow_to_float16(Vec v) { return Shorts(vcvt_f16_f32(v)); }

  static void store_low_bytes(int8_t* to, Words v) {
    const uint16x4_t shorts = vmovn_u32(v);
    write(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0));
  }

  static bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
};

#if defined(__ARM_FEATURE_DOTPROD)
// Arm with the int8 dot product: Graviton 2, Ampere Altra, Apple M1, Raspberry Pi 5 and later.
struct NeonDotprod : Neon {
  static Ints dot_int8(Ints sums, Ints weights, const int8_t* activations) {
    const Ints x = splat_bytes(activations);
    return vdotq_s32(sums, int8x16_t(weights), int8x16_t(x));
  }
};
#endif
