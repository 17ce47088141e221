// Adds up a tensor over the ranks of one host, through memory that they share.
//
// A rank posts a piece, waits until all have posted theirs, and adds them in rank order. Two
// places are enough: nobody posts piece n + 2 before all have posted n + 1, and so have read n.
#include <fcntl.h>

#include "kernel.h"

constexpr int64_t kPiece = 1 << 15;

struct Post {  // its size is _POST_BYTES in shared_board.py
  alignas(64) std::atomic<int64_t> count;
  alignas(64) float pieces[2][kPiece];
};

struct RankSumArguments {
  Post* posts;   // [size]
  int64_t file;  // in which each rank keeps the byte of its number locked
  int64_t rank, size;
  float* x;
  int64_t count;
};

namespace {

// The system drops a lock when its process closes the file, or dies.
bool is_present(const RankSumArguments& a, int64_t rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(a.file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

void await(const RankSumArguments& a, int64_t rank, int64_t number) {
  auto has_posted = [&] { return a.posts[rank].count.load(std::memory_order_acquire) >= number; };
  if (has_posted() || spin_until(has_posted)) return;
  while (!has_posted()) {
    if (!is_present(a, rank) && !has_posted()) throw RankLost{};
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace

void rank_sum(Pool&, const RankSumArguments& a) {
  Post& own = a.posts[a.rank];
  for (int64_t first = 0; first < a.count; first += kPiece) {
    float* x = a.x + first;
    const int64_t count = std::min(kPiece, a.count - first), number = own.count + 1;
    std::copy_n(x, count, own.pieces[number % 2]);
    own.count.store(number, std::memory_order_release);
    for (int64_t rank = 0; rank < a.size; ++rank) {
      await(a, rank, number);
      const float* piece = a.posts[rank].pieces[number % 2];
      if (rank == 0) std::copy_n(piece, count, x);
      else for (int64_t i = 0; i < count; ++i) x[i] += piece[i];
    }
  }
}
