// Implements the thread pool that pool.h describes.
//
// Between jobs a helper thread first spins, so that the next kernel of a step starts at once. It
// then sleeps on a condition variable, so that an idle server uses no CPU.
#include "pool.h"

#include <pthread.h>

ThreadPool::ThreadPool(int num_threads) : ranges_(num_threads) {
  for (int thread = 1; thread < num_threads; ++thread)
    helpers_.emplace_back([this, thread] { helper_loop(thread); });
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    closing_ = true;
    ++job_number_;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::pin_helper([[maybe_unused]] int helper, [[maybe_unused]] int cpu) {
#if defined(__linux__)
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  pthread_setaffinity_np(helpers_.at(helper).native_handle(), sizeof cpus, &cpus);
#endif
}

// Divides the tasks evenly among the threads, wakes the helpers, and takes part in the work.
void ThreadPool::run_job(int64_t count, const void* task, Invoke invoke) {
  task_ = task;
  invoke_ = invoke;
  num_unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t num_threads = ranges_.size();
  for (uint64_t thread = 0; thread < num_threads; ++thread) {
    std::atomic<uint64_t>& bounds = ranges_[thread].bounds;
    const uint64_t end = count * (thread + 1) / num_threads;
    const uint64_t begin = count * thread / num_threads;
    bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++job_number_;
  if (num_sleeping_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  run_tasks(0);
  while (!spin_until([&] { return num_unfinished_ == 0; })) {}
}

// Claims and runs tasks until none is left: first from this thread's range, then from the others'.
void ThreadPool::run_tasks(size_t thread) {
  int64_t num_finished = 0;
  for (size_t i = 0; i < ranges_.size(); ++i) {
    std::atomic<uint64_t>& bounds = ranges_[(thread + i) % ranges_.size()].bounds;
    uint64_t seen = bounds;  // Its low half is the next task, and its high half is the range's end.
    while (uint32_t(seen) < (seen >> 32)) {
      if (!bounds.compare_exchange_weak(seen, seen + 1)) continue;
      // A job cannot end while one of its tasks is claimed, so even a thread that arrives late
      // reads the `task_` of the job that it claimed from.
      invoke_(task_, uint32_t(seen));
      ++num_finished;
      seen = bounds;
    }
  }
  if (num_finished) num_unfinished_ -= num_finished;
}

void ThreadPool::helper_loop(size_t thread) {
  uint64_t last_job = 0;
  while (!closing_) {
    auto should_wake = [&] { return job_number_ != last_job || closing_; };
    if (!spin_until(should_wake)) {
      std::unique_lock<std::mutex> lock(mutex_);
      ++num_sleeping_;
      wake_.wait(lock, should_wake);
      --num_sleeping_;
    }
    last_job = job_number_;
    run_tasks(thread);
  }
}
