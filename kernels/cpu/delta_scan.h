// The delta rule's scan of one head's matrix S [key size, value size], one token after another.
//
// The columns of S do not depend on each other, so a strip of them takes a run of tokens while it
// stays in the core's cache. Each sum runs down one column, in one lane and in the order of the
// rows. Between two tokens nothing is kept that S does not determine. So a token's result has the
// same bits wherever a chunk or a run begins, and whether or not S was stored in between.
#pragma once

#include "state_pool.h"

constexpr int64_t kMaxDeltaHeadSize = 256;  // It bounds both the key size and the value size.
// Each vector of a strip's width takes three registers. Narrower strips would suit the L1 cache
// better, but decoding reads S from memory, which is faster in long pieces.
constexpr int kStripVectors = Isa::kRegisters / 4;

// What one token brings to one head, after the convolution and the norms.
struct alignas(64) DeltaToken {
  float query[kMaxDeltaHeadSize];
  float key[kMaxDeltaHeadSize];
  float value[kMaxDeltaHeadSize];
  float decay;
  float beta;
  int32_t target;  // The state that gets S after this token, or kNoState.
  float* out;      // [value size]: it gets query @ S.
};

// Where a strip of S lies. Row i of the strip starts at rows[i] + offset.
struct StripPlace {
  float* const* rows;
  int64_t offset;
};

// The arithmetic on a strip of `Vectors` vectors. Only a strip of one vector may be partial.
template <int Vectors>
struct Strip {
  int64_t num_rows;
  int64_t column;
  int64_t num_columns;
  Vec recalled[Vectors] = {};  // The next token's key @ S, before that token's decay.

  int64_t count() const { return Vectors > 1 ? kLanes : num_columns; }

  // Computes `recalled` for the first token of a run.
  [[gnu::flatten, gnu::noinline]] void recall(StripPlace from, const float* key) {
    Vec sums[Vectors] = {};
    for (int64_t row = 0; row < num_rows; ++row) {
      const float* state = from.rows[row] + from.offset;
      unroll<Vectors>([&](int v) {
        sums[v] = multiply_add(splat(key[row]), load(state + v * kLanes, count()), sums[v]);
      });
    }
    unroll<Vectors>([&](int v) { recalled[v] = sums[v]; });
  }

  // Adds a token to S in one pass, which also does what `recall` would do for `next_key`.
  [[gnu::flatten, gnu::noinline]] void update(StripPlace from, StripPlace to,
                                              const DeltaToken& token, const float* next_key) {
    const int64_t end_row = num_rows;
    const int64_t lanes = count();
    const Vec decay = splat(token.decay);
    Vec deltas[Vectors];
    unroll<Vectors>([&](int v) {
      deltas[v] = (load(token.value + column + v * kLanes) - recalled[v] * decay) * token.beta;
    });
    Vec outs[Vectors] = {};
    Vec sums[Vectors] = {};
    for (int64_t row = 0; row < end_row; ++row) {
      const float* old_state = from.rows[row] + from.offset;
      float* new_state = to.rows[row] + to.offset;
      const Vec key = splat(token.key[row]);
      const Vec query = splat(token.query[row]);
      const Vec later_key = splat(next_key[row]);
      unroll<Vectors>([&](int v) {
        const Vec state = multiply_add(key, deltas[v], load(old_state + v * kLanes, lanes) * decay);
        store(new_state + v * kLanes, state, lanes);
        outs[v] = multiply_add(query, state, outs[v]);
        sums[v] = multiply_add(later_key, state, sums[v]);
      });
    }
    unroll<Vectors>([&](int v) {
      store(token.out + column + v * kLanes, outs[v], lanes);
      recalled[v] = sums[v];
    });
  }
};

// One value head of one sequence, during one step.
//
// S is never copied. A token reads it where the token before left it, and writes it to its target
// if it has one, and to this object's own memory otherwise.
class HeadScan {
 public:
  HeadScan(const StatePool& states, int64_t head, int64_t key_size, int32_t source)
      : states_(states), first_row_(head * key_size), key_size_(key_size), current_(source) {
    for (int64_t row = 0; row < key_size; ++row) own_rows_[row] = own_ + row * kStripColumns;
    if (source == kNoState)
      std::fill_n(own_, key_size * round_up(states.row_size, kStripColumns), 0.f);
  }

  // Adds `tokens` [count] to S, and writes each one's `out`. It calls `meanwhile(i)` once for each
  // token, at intervals in which memory is idle.
  template <class Meanwhile>
  void run(const DeltaToken* tokens, int64_t count, Meanwhile meanwhile) {
    const int64_t size = states_.row_size;
    int64_t column = 0;
    for (; column + kStripColumns <= size; column += kStripColumns)
      run_strip(Strip<kStripVectors>{key_size_, column, kStripColumns}, tokens, count, meanwhile);
    for (; column < size; column += kLanes)
      run_strip(Strip<1>{key_size_, column, size - column}, tokens, count, meanwhile);
    current_ = tokens[count - 1].target;
  }

 private:
  static constexpr int64_t kStripColumns = kStripVectors * kLanes;

  // The addresses of this head's rows in a stored state.
  struct StoredRows {
    int32_t state = kNoState;
    float* rows[kMaxDeltaHeadSize];
  };

  template <int Vectors, class Meanwhile>
  void run_strip(Strip<Vectors> strip, const DeltaToken* tokens, int64_t count,
                 Meanwhile meanwhile) {
    StripPlace from = find_strip(current_, strip.column);
    strip.recall(from, tokens[0].key);
    for (int64_t i = 0; i < count; ++i) {
      const StripPlace to = find_strip(tokens[i].target, strip.column);
      strip.update(from, to, tokens[i], tokens[std::min(i + 1, count - 1)].key);
      from = to;
      if (strip.column == 0) meanwhile(i);
    }
  }

  // Returns a strip's place in a state, or in `own_` for kNoState. The place that the call before
  // returned stays valid.
  StripPlace find_strip(int32_t state, int64_t column) {
    if (state == kNoState) {
      const int64_t column_in_strip = column % kStripColumns;
      return {own_rows_, (column - column_in_strip) * key_size_ + column_in_strip};
    }
    if (stored_[newest_].state != state) newest_ = 1 - newest_;
    StoredRows& stored = stored_[newest_];
    if (stored.state != state) states_.find_rows(state, first_row_, key_size_, stored.rows);
    stored.state = state;
    return {stored.rows, column};
  }

  const StatePool& states_;
  const int64_t first_row_;
  const int64_t key_size_;
  int32_t current_;  // The state that holds S, or kNoState if `own_` does.
  StoredRows stored_[2];
  int newest_ = 0;
  float* own_rows_[kMaxDeltaHeadSize];
  // [strips, key size, kStripColumns]. With the rows of a stored state, which lie further apart, a
  // narrow strip would crowd into a few sets of the L1 cache.
  alignas(64) float own_[kMaxDeltaHeadSize * kMaxDeltaHeadSize];
};
