// The work-stealing thread pool that runs every kernel's parallel loops.
//
// One parallel loop is a job, and each of its iterations is a task. Each thread starts on its own
// range of consecutive tasks, so that it streams through memory, and then steals tasks from its
// neighbours. A job ends when its tasks are done, without waiting for every thread to report. So a
// thread that has lost its core to another process, such as the router, delays one task at most.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "isa/isa.h"

// Spins until `done()` is true, and regularly yields the core to other processes. Returns false
// after 2 ms, which is longer than the gap between two steps of a busy server.
template <class Done>
bool spin_until(Done done) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::milliseconds(2);
  while (Clock::now() < deadline) {
    for (int i = 0; i < 256; ++i) {
      if (done()) return true;
      spin_hint();
    }
    std::this_thread::yield();
  }
  return false;
}

// Temporary memory for one kernel at a time. A kernel's n-th allocation reuses the n-th buffer,
// which never shrinks, so a steady state allocates nothing.
class Scratch {
 public:
  // Frees what is allocated during its lifetime, so that a kernel's next phase reuses the buffers.
  class Scope {
   public:
    explicit Scope(Scratch& scratch) : scratch_(scratch), num_used_before_(scratch.num_used_) {}
    Scope(const Scope&) = delete;
    ~Scope() { scratch_.num_used_ = num_used_before_; }

   private:
    Scratch& scratch_;
    const size_t num_used_before_;
  };

  // Returns room for `count` values, which is aligned to a cache line, and valid until `reset`.
  template <class T>
  T* allocate(int64_t count) {
    if (num_used_ == buffers_.size()) buffers_.emplace_back();
    std::vector<CacheLine>& lines = buffers_[num_used_++];
    const size_t num_lines = count * sizeof(T) / sizeof(CacheLine) + 1;
    if (num_lines > lines.size()) lines.resize(num_lines);
    return reinterpret_cast<T*>(lines.data());
  }

  void reset() { num_used_ = 0; }

 private:
  // The unit of allocation, which makes the vector align its memory.
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  std::vector<std::vector<CacheLine>> buffers_;
  size_t num_used_ = 0;
};

// Runs one job at a time on `num_threads` threads. The caller's thread is thread 0.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  // Keeps a helper thread on one CPU. If the system refuses, the thread stays free to move.
  void pin_helper(int helper, int cpu);

  // Runs `task(0)` to `task(count - 1)` in parallel, and returns when all of them are done.
  template <class Task>
  void parallel_for(int64_t count, const Task& task) {
    max_tasks_ = std::max(max_tasks_, count);
    if (count == 0) return;
    if (count == 1) return task(0);
    run_job(count, &task,
            [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); });
  }

  int64_t num_threads() const { return ranges_.size(); }

  // A job of this many tasks keeps all the threads busy until near its end. A kernel that would
  // have fewer cuts its work finer, although that costs some efficiency.
  int64_t min_tasks() const { return num_threads() == 1 ? 1 : 4 * num_threads(); }

  // Returns the most tasks that a job has had since the last call. It bounds the threads that a
  // kernel can keep busy, so a machine with few cores can check that by counting.
  int64_t reset_max_tasks() { return std::exchange(max_tasks_, 0); }

  Scratch scratch;  // Only the caller's thread may allocate from it. A job's tasks may then use it.

 private:
  // Calls a task whose type was erased, with the task's index.
  using Invoke = void (*)(const void*, int64_t);

  // The unclaimed tasks of one thread, packed as `end << 32 | next`, so that one compare-and-swap
  // can check the range and claim a task.
  struct alignas(64) TaskRange {
    std::atomic<uint64_t> bounds{0};
  };

  void run_job(int64_t count, const void* task, Invoke invoke);
  void take_part(int64_t thread, uint64_t job);
  int64_t run_range(int64_t owner, bool is_stealing);
  int64_t steal(int64_t thread, int64_t max_distance);
  void helper_loop(int64_t thread);

  std::vector<TaskRange> ranges_;  // [num_threads]
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(64) int64_t max_tasks_ = 0;
  alignas(64) std::atomic<int64_t> num_unfinished_{0};
  alignas(64) std::atomic<uint64_t> job_number_{0};  // Helpers watch it to notice a new job.
  std::atomic<int> num_sleeping_{0};
  std::atomic<bool> closing_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};
