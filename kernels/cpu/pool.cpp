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
  const uint64_t job = ++job_number_;
  if (num_sleeping_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  take_part(0, job);
  while (!spin_until([&] { return num_unfinished_ == 0; })) {
  }
}

// Runs this thread's own tasks, and then those that others have left.
//
// Looking at a range moves its cache line between cores, and a decode step has hundreds of jobs of
// a few microseconds. So a thread looks only at its neighbours, unless the job drags on.
void ThreadPool::take_part(int64_t thread, uint64_t job) {
  constexpr int64_t kNeighbourDistance = 2;
  constexpr std::chrono::microseconds kPatience(20);

  int64_t num_finished = run_range(thread, /*is_stealing=*/false);
  num_finished += steal(thread, kNeighbourDistance);
  if (num_finished) num_unfinished_ -= num_finished;
  const bool has_seen_every_range = num_threads() <= 2 * kNeighbourDistance + 1;
  if (has_seen_every_range) return;

  // Helpers do not poll the count of unfinished tasks, because that would slow its updates.
  auto is_over = [&] { return thread == 0 ? num_unfinished_ == 0 : job_number_ != job; };
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (std::chrono::steady_clock::now() < deadline) {
    if (is_over()) return;
    spin_hint();
  }
  if (num_unfinished_ > 0) num_unfinished_ -= steal(thread, num_threads());
}

// Runs the tasks of the threads up to `max_distance` away, nearest first. Returns their number.
int64_t ThreadPool::steal(int64_t thread, int64_t max_distance) {
  int64_t num_finished = 0;
  const int64_t num_victims = std::min(2 * max_distance, num_threads() - 1);
  for (int64_t i = 0; i < num_victims; ++i) {
    const int64_t distance = i / 2 + 1;
    const int64_t victim = i % 2 == 0 ? thread + distance : thread + num_threads() - distance;
    num_finished += run_range(victim % num_threads(), /*is_stealing=*/true);
  }
  return num_finished;
}

// Claims and runs the tasks of one range until none is left, and returns how many it ran. A thief
// takes them from the end, so that the owner's stream through memory stays unbroken.
int64_t ThreadPool::run_range(int64_t owner, bool is_stealing) {
  std::atomic<uint64_t>& bounds = ranges_[owner].bounds;
  int64_t num_finished = 0;
  while (true) {
    uint64_t seen = bounds;
    uint64_t next = uint32_t(seen);
    uint64_t end = seen >> 32;
    if (next == end) return num_finished;
    const uint64_t task = is_stealing ? --end : next++;
    if (!bounds.compare_exchange_weak(seen, end << 32 | next)) continue;
    // A job cannot end while one of its tasks is claimed, so even a thread that arrives late reads
    // the `task_` of the job that it claimed from.
    invoke_(task_, task);
    ++num_finished;
  }
}

void ThreadPool::helper_loop(int64_t thread) {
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
    take_part(thread, last_job);
  }
}
