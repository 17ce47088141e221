// Typed argument blocks: how Python passes arguments to a kernel.
//
// A kernel takes one struct, which names its members in FIELDS. The struct is the only declaration
// of the block. The library describes it as JSON, and arguments.py packs each call's keyword
// arguments by that description, and checks their names and types. On this side, the compiler
// checks that FIELDS leaves no member out, and `run_calls` checks the size of every block.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "pool.h"
#include "simd.h"

// C++17 has no reflection, so a macro provides the members and their names. A member is an int64_t,
// a double, an enum, a pointer, a List, a Table, or a struct with FIELDS, whose own fields count as
// the block's. Each field is 8 bytes wide.
#define FIELDS(...)                                             \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() const { return std::tie(__VA_ARGS__); }

// A field that holds any number of blocks. They lie later in the same call, so that a recorded call
// is plain bytes. It must not be copied, because it finds them from its own address.
template <class Block>
class List {
 public:
  List() = default;
  List(const List&) = delete;

  int64_t size() const { return size_; }
  const Block* end() const { return begin() + size_; }
  const Block* begin() const {
    return reinterpret_cast<const Block*>(reinterpret_cast<const char*>(this) + offset_bytes_);
  }

 private:
  int32_t offset_bytes_;
  int32_t size_;
};

// A field that points to blocks outside the call. They are packed once, for all the calls that use
// them, which suits many blocks that never change.
template <class Block>
struct Table {
  const Block* items;
};

template <class Block>
std::string describe_block();

// These return a field's type, as JSON.
inline std::string describe_type(int64_t) { return "\"int\""; }
inline std::string describe_type(double) { return "\"float\""; }
inline std::string describe_type(DType) { return "\"dtype\""; }
inline std::string describe_type(const void*) { return "\"tensor\""; }
inline std::string describe_type(const float*) { return "\"float32\""; }
inline std::string describe_type(const int32_t*) { return "\"int32\""; }
inline std::string describe_type(const int64_t*) { return "\"int64\""; }
inline std::string describe_type(const uint8_t*) { return "\"uint8\""; }

template <class Enum, class = std::enable_if_t<std::is_enum_v<Enum>>>
std::string describe_type(Enum) {
  return describe_type(int64_t{});
}

template <class Block>
std::string describe_type(const List<Block>&) {
  return describe_block<Block>();
}

template <class Block>
std::string describe_type(Table<Block>) {
  return "[" + describe_block<Block>() + "]";
}

// Writes `"name": type` for each field of `block` to `entries`, at the field's own place.
template <class Block>
void describe_fields(const Block& block, std::string* entries) {
  std::string_view names = Block::kFieldNames;
  auto describe = [&](const auto& field) {
    const std::string name(names.substr(0, names.find(", ")));
    names.remove_prefix(std::min(names.size(), name.size() + 2));
    const auto offset =
        reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&block);
    if constexpr (sizeof field > 8) {
      describe_fields(field, entries + offset / 8);
    } else {
      static_assert(sizeof field == 8, "a field must be 8 bytes wide");
      entries[offset / 8] = '"' + name + "\": " + describe_type(field);
    }
  };
  auto describe_all = [&](const auto&... fields) {
    static_assert((sizeof fields + ...) == sizeof(Block), "FIELDS must list every member");
    (describe(fields), ...);
  };
  std::apply(describe_all, block.fields());
}

// Returns a JSON object of each field's name and type, in the order in which they lie in memory.
template <class Block>
std::string describe_block() {
  std::vector<std::string> entries(sizeof(Block) / 8);
  describe_fields(Block{}, entries.data());
  std::string json;
  for (const std::string& entry : entries) json += (json.empty() ? "{" : ", ") + entry;
  return json + "}";
}

// A kernel as the library exports it, with the type of its arguments erased.
struct Kernel {
  void (*run)(ThreadPool&, const void* arguments);
  int64_t block_bytes;
  std::string description;
};

template <auto Function, class Arguments>
Kernel make_kernel(void (*)(ThreadPool&, const Arguments&)) {
  auto run = [](ThreadPool& pool, const void* arguments) {
    Function(pool, *static_cast<const Arguments*>(arguments));
  };
  return {run, sizeof(Arguments), describe_block<Arguments>()};
}

// Exports `function` as `kernel_<function>`, which is the name that library.py looks for.
#define EXPORT_KERNEL(function)                                                 \
  extern "C" [[gnu::visibility("default")]] const Kernel* kernel_##function() { \
    static const Kernel* kernel = new Kernel(make_kernel<function>(function));  \
    return kernel;                                                              \
  }
