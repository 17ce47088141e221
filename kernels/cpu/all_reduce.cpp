// Sums a tensor over the ranks of one host, through shared memory.
//
// The tensor is reduced in chunks. Each rank publishes its chunk in its own mailbox, waits for the
// other ranks' chunks, and adds them in rank order, so that every rank gets the same bits.
//
// Two buffers in a mailbox are enough. A rank publishes chunk n + 2 only after every rank has
// published chunk n + 1, and by then every rank has read chunk n.
#include <fcntl.h>

#include "kernel.h"

constexpr int64_t kChunkFloats = 1 << 15;

// The shared memory that one rank writes and all ranks read. Its size is _MAILBOX_BYTES in Python.
struct Mailbox {
  alignas(64) std::atomic<int64_t> num_published;
  alignas(64) float buffers[2][kChunkFloats];  // Chunk n is in buffer n % 2.
};

// The arguments of `all_reduce`, which sums `x` in place.
struct AllReduceArguments {
  void* mailboxes;  // A Mailbox for each rank.
  int64_t fd;       // The mailboxes' file. Each rank keeps the byte at its own index locked.
  int64_t rank;
  int64_t world_size;
  float* x;  // [count]
  int64_t count;
  FIELDS(mailboxes, fd, rank, world_size, x, count)

  Mailbox& mailbox(int64_t owner) const { return static_cast<Mailbox*>(mailboxes)[owner]; }
};

namespace {

// Whether `rank` still holds its lock. The system releases a lock when its process closes the file
// or dies.
bool is_alive(const AllReduceArguments& args, int64_t rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(args.fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// Waits until `rank` has published the chunk. Throws RankLost if the rank has left without it.
void wait_for_chunk(const AllReduceArguments& args, int64_t rank, int64_t chunk_number) {
  auto is_published = [&] {
    return args.mailbox(rank).num_published.load(std::memory_order_acquire) >= chunk_number;
  };
  if (is_published() || spin_until(is_published)) return;
  while (!is_published()) {
    // The rank may have published just before it left, so the chunk is checked again.
    if (!is_alive(args, rank) && !is_published()) throw RankLost{};
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void all_reduce(ThreadPool&, const AllReduceArguments& args) {
  Mailbox& own = args.mailbox(args.rank);
  for (int64_t first = 0; first < args.count; first += kChunkFloats) {
    float* x = args.x + first;
    const int64_t count = std::min(kChunkFloats, args.count - first);
    const int64_t chunk_number = own.num_published + 1;
    std::copy_n(x, count, own.buffers[chunk_number % 2]);
    own.num_published.store(chunk_number, std::memory_order_release);
    for (int64_t rank = 0; rank < args.world_size; ++rank) {
      wait_for_chunk(args, rank, chunk_number);
      const float* chunk = args.mailbox(rank).buffers[chunk_number % 2];
      if (rank == 0) {
        std::copy_n(chunk, count, x);
      } else {
        for (int64_t i = 0; i < count; ++i) x[i] += chunk[i];
      }
    }
  }
}

}  // namespace

EXPORT_KERNEL(all_reduce)
