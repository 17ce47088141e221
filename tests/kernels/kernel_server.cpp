// Usage: kernel_server FOLDER BUILD THREADS
//
// Runs one build of the kernels for emulator.py, in a process that an emulator can run. It loads
// the builds from FOLDER. Each request and each reply is an int64 length and that many bytes.
//
// A request is "?" and a build's name, "=" and a kernel's name, or "!" and calls to run. The calls'
// tensors lie in the file FOLDER/memory, which both processes map.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>

template <class Result, class... Arguments>
Result call(void* library, const std::string& name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name.c_str()))(arguments...);
}

void reply(const std::string& text) {
  const int64_t size = text.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(text.data(), 1, size, stdout);
  std::fflush(stdout);
}

int main(int, char** arguments) {
  const std::string folder = arguments[1];
  void* portable = dlopen((folder + "/_kernels_portable.so").c_str(), RTLD_NOW);
  void* library = dlopen((folder + "/_kernels_" + arguments[2] + ".so").c_str(), RTLD_NOW);
  void* pool = call<void*>(library, "pool_create", std::stoi(arguments[3]));
  const int file = open((folder + "/memory").c_str(), O_RDWR);
  void* memory =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  reply(std::to_string(uintptr_t(memory)));

  for (int64_t size; std::fread(&size, sizeof size, 1, stdin) == 1;) {
    const char kind = std::getchar();
    std::string body(size - 1, '\0');
    if (std::fread(body.data(), 1, body.size(), stdin) != body.size()) return 1;
    if (kind == '?') {
      reply(std::to_string(call<bool>(portable, "processor_supports", body.c_str())));
    } else if (kind == '=') {
      void* kernel = call<void*>(library, "kernel_" + body);
      const char* fields = call<const char*>(library, "describe_arguments", kernel);
      reply("[" + std::to_string(uintptr_t(kernel)) + ", " + fields + "]");
    } else {
      reply(std::to_string(call<int>(library, "run_calls", pool, body.data(), size - 1)));
    }
  }
}
