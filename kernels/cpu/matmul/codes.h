// How a chunk of a panel stores integer codes. Each class here provides:
//
// - kBits, the width of a stored code, and kMaxCode, a bound on what a code decodes to;
// - `decode`, which gives the microkernel one step's codes for a vector of lanes.
//
// A chunk has one plane for each bit of a code, and a plane has a word for each lane. With 8 bits,
// plane s is the four codes of step s. Otherwise planes 0 to 3 have the low four bits of two steps
// each, and the planes after them have the remaining bits of eight steps (5 bits) or four (6 bits).
#pragma once

#include "panels.h"

constexpr int64_t kPlaneBytes = kPanelOutputs * sizeof(uint32_t);
constexpr int kWordsPerChunk = kChunkInputs / sizeof(uint32_t);  // Of one output's decoded codes.

// Writes one output's codes, which are `words` [kWordsPerChunk], into its lane of a chunk.
inline void encode_chunk(int64_t bits, const uint32_t* words, int64_t lane, char* chunk) {
  uint32_t planes[8] = {};
  unroll<kWordsPerChunk>([&](int step) {
    if (bits == 8) {
      planes[step] = words[step];
      return;
    }
    planes[step / 2] |= (words[step] & 0x0f0f0f0f) << (step % 2 * 4);
    if (bits == 5) planes[4] |= (words[step] >> 4 & 0x01010101) << step;
    if (bits == 6) planes[4 + step / 4] |= (words[step] >> 4 & 0x03030303) << (step % 4 * 2);
  });
  for (int plane = 0; plane < bits; ++plane)
    write(chunk + plane * kPlaneBytes + lane * sizeof(uint32_t), planes[plane]);
}

// Codes that are multiplied as they are.
template <int Bits>
struct PlainCodes {
  static constexpr int kBits = Bits;
  static constexpr int kMaxCode = (1 << Bits) - 1;

  Words decode(const uint32_t* first_lane, int step) const {
    auto plane = [&](int index) { return read<Words>(first_lane + index * kPanelOutputs); };
    if constexpr (Bits == 8) return plane(step);
    // Moves the bits of each byte that start at `bit`, so that they start at bit 4.
    auto move_to_bit_4 = [](Words w, int bit) { return bit < 4 ? w << (4 - bit) : w >> (bit - 4); };
    Words codes = plane(step / 2) >> (step % 2 * 4) & 0x0f0f0f0f;
    if constexpr (Bits == 5) codes |= move_to_bit_4(plane(4), step) & 0x10101010;
    if constexpr (Bits == 6) codes |= move_to_bit_4(plane(4 + step / 4), step % 4 * 2) & 0x30303030;
    return codes;
  }
};

// Indices of 4 bits into a table of codes.
struct TableCodes {
  static constexpr int kBits = 4;
  static constexpr int kMaxCode = 255;

  Words table;

  Words decode(const uint32_t* first_lane, int step) const {
    return Isa::look_up(table, PlainCodes<4>{}.decode(first_lane, step));
  }
};

// Calls `body` with the object that decodes a matrix's codes.
template <class Body>
void dispatch_codes(const BlockLayout& layout, Body body) {
  const uint32_t shifts = layout.shift() * 0x01010101u;
  if (layout.table) return body(TableCodes{Isa::load_byte_table(layout.table) ^ shifts});
  if (layout.bits == 4) return body(PlainCodes<4>{});
  if (layout.bits == 5) return body(PlainCodes<5>{});
  if (layout.bits == 6) return body(PlainCodes<6>{});
  body(PlainCodes<8>{});
}
